import pytest

from trainprobe.gpu.allocator.config import MIB, AllocatorConfig, cublas_workspace_bytes

ACCEPTED = [
    ("", {}),
    ("backend:native,pinned_num_register_threads:8", {}),
    (" expandable_segments : True ,", {"expandable_segments": True}),
    ("max_split_size_mb:128", {"max_split_size": 128 * MIB}),
    ("max_split_size_mb:128MB", {"max_split_size": 128 * MIB}),
    ("max_split_size_mb:-1", {}),
    ("max_non_split_rounding_mb:64", {"max_non_split_rounding": 64 * MIB}),
    ("garbage_collection_threshold:0.6", {"garbage_collection_threshold": 0.6}),
    (
        "large_segment_size_mb:32",
        {"large_segment_size": 32 * MIB, "max_non_split_rounding": 32 * MIB},
    ),
    ("backend:cudaMallocAsync", {"unmodelled": ("backend:cudaMallocAsync",)}),
]
REFUSED = [
    "expandable_segments:true",
    "expandable_segments=True",
    "expandable_segment:True",
    "expandable_segments",
    "max_split_size_mb:19",
    "max_split_size_mb:lots",
    "max_split_size_mb:24,large_segment_size_mb:32",
    "large_segment_size_mb:10",
    "garbage_collection_threshold:1",
    "roundup_power2_divisions:3",
    "roundup_power2_divisions:[256:1",
    "backend:other",
]


@pytest.mark.parametrize(("text", "fields"), ACCEPTED)
def test_parse(text: str, fields: dict) -> None:
    assert AllocatorConfig.parse(text) == AllocatorConfig(**fields)


@pytest.mark.parametrize("text", REFUSED)
def test_refusal_names_the_variable(text: str) -> None:
    with pytest.raises(ValueError, match=r"^PYTORCH_ALLOC_CONF: "):
        AllocatorConfig.from_environment({"PYTORCH_ALLOC_CONF": text})


def test_the_cuda_variable_hides_the_general_one() -> None:
    env = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    assert AllocatorConfig.from_environment(env).expandable_segments
    env["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
    assert AllocatorConfig.from_environment(env) == AllocatorConfig(max_split_size=64 * MIB)


@pytest.mark.parametrize(
    ("divisions", "size", "rounded"),
    [
        ("4", 1200, 1536),  # too small to divide into steps of 512
        ("4", 1200 * MIB, 1280 * MIB),
        ("4", 1024 * MIB, 1024 * MIB),
        ("[256:2,512:4,>:8]", 70 * MIB, 96 * MIB),
        ("[256:2,512:4,>:8]", 513 * MIB, 640 * MIB),
        ("[256:2,512:4,>:8]", 1025 * MIB, 1152 * MIB),
        ("[256:1]", 70 * MIB, 70 * MIB),
    ],
)
def test_rounding(divisions: str, size: int, rounded: int) -> None:
    assert AllocatorConfig.parse(f"roundup_power2_divisions:{divisions}").rounded(size) == rounded


@pytest.mark.parametrize(
    ("capability", "setting", "size"),
    [
        ((7, 5), "", 8_519_680),
        ((9, 0), "", 32 * MIB),
        ((12, 0), "nonsense", 32 * MIB),
        ((8, 0), ":4096:8", 32 * MIB),
        ((9, 0), ":4096:2:16:8", 8_519_680),
        ((9, 0), ":0:0", 0),
    ],
)
def test_cublas_workspace(capability: tuple[int, int], setting: str, size: int) -> None:
    assert cublas_workspace_bytes(capability, {"CUBLAS_WORKSPACE_CONFIG": setting}) == size


def test_a_later_call_resets_only_some_options():
    first = AllocatorConfig.parse("expandable_segments:True,max_split_size_mb:64")
    later = first.updated("garbage_collection_threshold:0.5")
    assert later == AllocatorConfig(expandable_segments=True, garbage_collection_threshold=0.5)
    assert later.updated("expandable_segments:False") == AllocatorConfig()
