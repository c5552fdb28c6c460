import json
import pickle

from trainprobe.commands.verdict.ruling import with_memory_of
from trainprobe.records.notices import Notice, kind_of
from trainprobe.records.results import Fit


def test_a_notice_is_its_sentence_and_keeps_its_kind():
    notice = pickle.loads(pickle.dumps(Notice("growth", "It grows.")))
    assert (notice, json.dumps(notice), kind_of(notice)) == ("It grows.", '"It grows."', "growth")
    assert kind_of("It grows.") is None


def test_judging_another_length_replaces_only_the_warnings_about_growth():
    plain = "Memory grows, says a worker."
    old = Fit("t4", "simulated", "fits", warnings=[Notice("growth", "Old."), plain])
    new = Fit("t4", "simulated", "oom", warnings=[Notice("growth", "New."), "Other."])
    judged = with_memory_of(old, new)
    assert (judged.verdict, judged.warnings, old.verdict) == ("oom", [plain, "New."], "fits")
