import csv
import gzip
from dataclasses import replace
from pathlib import Path

import pytest

from trainprobe.errors import UsageError
from trainprobe.gpu import catalogue
from trainprobe.gpu.catalogue.cards import all_gpus, find_gpu, find_gpus, other_gpus
from trainprobe.records.gpu import Gpu
from trainprobe.units import format_size
from trainprobe.userfiles import read_toml

SAMPLE = Path(__file__).with_name("sample_gpu_v1.toml")
MEASUREMENTS = Path(__file__).resolve().parents[4] / "shared" / "measurements"
PROMISED = (
    "t4,p100,v100-16gb,v100-32gb,l4,a10,a10g,l40s,a6000,a100-40gb,a100-80gb,"
    "h100,h100-pcie,h200,b200,rtx3060,rtx3090,rtx4090,rtx5090"
)


def from_text(folder: Path, text: str) -> Gpu:
    (folder / "mine.toml").write_text(text)
    return find_gpu(str(folder / "mine.toml"))


def test_promised_names_exist() -> None:
    assert [gpu.name for gpu in find_gpus(PROMISED)] == PROMISED.split(",")
    assert format_size(find_gpu("t4").memory_bytes) == "14.56 GiB"


@pytest.mark.parametrize(
    "gpu",
    [*all_gpus(), *(g for g in other_gpus() if g.platform == "cuda")],
    ids=lambda gpu: gpu.name,
)
def test_card_is_complete_and_consistent(gpu: Gpu) -> None:
    assert find_gpu(gpu.title) == find_gpu(gpu.name.upper()) == gpu
    assert (gpu.fp16_tflops is not None) == (gpu.capability >= (7, 0))
    assert (gpu.bf16_tflops is not None) == (gpu.capability >= (8, 0))
    assert (gpu.tf32_tflops is not None) == (gpu.capability >= (8, 0))
    assert gpu.link_bytes_per_second >= gpu.pcie_bytes_per_second
    assert gpu.memory_bytes_per_second > gpu.link_bytes_per_second
    # The fp32 rate implies a clock, which catches a slip in it or in the multiprocessor count.
    lanes = 64 if gpu.capability in [(6, 0), (7, 0), (7, 5), (8, 0)] else 128
    assert 1.0 < gpu.fp32_tflops * 1000 / (2 * lanes * gpu.sm_count) < 2.7


def test_figures_have_sources_and_estimates_are_marked() -> None:
    files = Path(catalogue.__file__).parent.glob("*.toml")
    for table in (table for file in files for table in read_toml(file)["gpu"]):
        assert all(table["sources"][key] for key in ("memory", "context", "rest"))
    assert "context_bytes" in find_gpu("p100").estimated
    assert "context_bytes" not in find_gpu("t4").estimated


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" Tesla T4 ", "t4"),
        ("nvidia-tesla-t4", "t4"),
        ("4090", "rtx4090"),
        ("A100 80 GB", "a100-80gb"),
        ("a100_40", "a100-40gb"),
        ("RTX A6000", "a6000"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("H100 SXM", "h100"),
        ("A10G", "a10g"),
        ("RTX 4090 (laptop)", "rtx4090-laptop"),
        ("1080 Ti", "gtx1080ti"),
        ("Apple M2 Max", "m2-max"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_spellings(typed: str, name: str) -> None:
    assert find_gpu(typed).name == name


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("a100", "ambiguous.*a100-40gb, a100-80gb"),
        ("Tesla V100", "ambiguous.*v100-16gb, v100-32gb"),
        ("t5", "Did you mean t4"),
        ("rtx4095", "Unknown.*rtx4090"),
        ("rtx2050", "Unknown"),
        ("rtx40", "GPU 'rtx40'"),  # not forty cards called "rt"
        ("GTX 16", "GPU 'GTX 16'"),
        ("rx79", "GPU 'rx79'"),
        ("RTX 3060 (8GB)", "Unknown"),
        ("nvidia", "Unknown"),
        ("missing.toml", "Cannot read missing.toml"),
        (" , ", "No GPU"),
    ],
)
def test_another_card_is_never_substituted(typed: str, message: str) -> None:
    with pytest.raises(UsageError, match=message):
        find_gpus(typed)


def test_lists_keep_their_order_without_repeats() -> None:
    names = [gpu.name for gpu in find_gpus(["l4, t4,", "Tesla T4", str(SAMPLE)])]
    assert names == ["l4", "t4", "lab-card"]


def test_several_of_a_card_from_a_file(tmp_path: Path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text('base = "l4"')
    assert find_gpu("2xmine.toml") == find_gpu("mine.toml x2")
    Path("2xmine.toml").write_text('base = "t4"')
    assert find_gpu("2xmine.toml").count == 1


def test_a_stray_file_does_not_hide_a_card(tmp_path: Path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("t4").write_text("a log")
    Path("t4.toml").write_text('base = "l4"')
    assert find_gpu("t4").title == "Tesla T4"
    with pytest.raises(UsageError, match="Two different GPUs are called 't4'"):
        find_gpus("t4,t4.toml")


@pytest.mark.skipif(not MEASUREMENTS.is_dir(), reason="needs ../shared/measurements")
def test_every_measured_card_resolves() -> None:
    names = set()
    for path in [*MEASUREMENTS.rglob("*.csv.gz"), MEASUREMENTS / "memory.csv"]:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            rows = csv.reader(file)
            column = next(rows).index("gpu")
            names |= {row[column] for row in rows}
    assert len(find_gpus(sorted(names))) >= 20


def test_frozen_sample() -> None:
    assert find_gpu(str(SAMPLE)) == Gpu(
        name="lab-card",
        title="Lab Card 20GB",
        memory_bytes=39 * 2**29,
        capability=(8, 6),
        context_bytes=300 * 2**20,
        sm_count=56,
        fp32_tflops=23.7,
        tf32_tflops=47.3,
        fp16_tflops=94.6,
        bf16_tflops=94.6,
        memory_bytes_per_second=640e9,
        l2_bytes=6 * 2**20,
        link_bytes_per_second=56e9,
        link_latency_seconds=5e-6,
        pcie_bytes_per_second=31.5e9,
    )


def test_titles_may_hold_any_text(tmp_path: Path) -> None:
    gpu = from_text(tmp_path, 'base = "t4"\ntitle = "Zo\\u00eb\\u00a0card"')
    assert gpu.title == "Zo\u00eb card"


def test_base_supplies_the_rest(tmp_path: Path) -> None:
    gpu = from_text(tmp_path, 'Base = "Tesla T4"\nMEMORY = "8GiB"')
    assert gpu == replace(find_gpu("t4"), name="mine", memory_bytes=8 * 2**30)


@pytest.mark.parametrize("capability", ["8.6", '"8.6"', "[8, 6]", '"SM_86"'])
def test_smallest_file_estimates_the_context(tmp_path: Path, capability: str) -> None:
    gpu = from_text(tmp_path, f'memory = "8GiB"\ncapability = {capability}\nsm-count = 40')
    assert (gpu.capability, gpu.fp32_tflops, gpu.estimated) == ((8, 6), None, ("context_bytes",))
    assert format_size(gpu.context_bytes) == "204 MiB"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "memory is missing"),
        ('base = "a100"', "base: .*ambiguous"),
        ('schema = 2\nbase = "t4"', "schema is 2"),
        ('memroy = "8GiB"', "'memroy'. Did you mean memory"),
        ("memory = 16", "memory: .*16GiB"),
        ("memory = 16GiB", "memory = 16GiB"),
        ('base = "t4"\nmemory = "100MiB"', "memory .* larger than context"),
        ("capability = 86", "capability: "),
        ("sm_count = true", "sm_count: "),
        ("sm_count = 1.5", "sm_count: "),
        ("fp32_tflops = nan", "fp32_tflops: "),
        ("memory_bandwidth = 320", "memory_bandwidth: .*GB/s"),
        ("link_latency = 5", "link_latency: .*5 us"),
        ("name = []", "name: "),
    ],
)
def test_a_mistake_names_its_key(tmp_path: Path, text: str, message: str) -> None:
    with pytest.raises(UsageError, match=rf"mine\.toml.*{message}"):
        from_text(tmp_path, text)
