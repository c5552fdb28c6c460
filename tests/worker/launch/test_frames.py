import json

import psutil

from trainprobe.worker.launch import frames


def test_only_the_users_files_are_theirs():
    assert all(map(frames.is_user_file, [__file__, "train.py", "train.ipynb, cell 3"]))
    others = [json.__file__, psutil.__file__, frames.__file__, "<frozen os>", "numpy/mtrand.pyx"]
    assert not any(map(frames.is_user_file, others))
