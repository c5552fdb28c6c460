def test_cells_share_one_main_and_magics_are_handled(project):
    project.write("work/helper.py", "VALUE = 5")
    project.write("work/data/x.txt", "read")
    project.notebook(
        "work/train.ipynb",
        "from __future__ import annotations\n!touch made \\\n  too\n%matplotlib inline\nBATCH = 8",
        "%%bash\ntouch made",
        "pip install torch",
        "%%time\nimport helper, os\nx: Unknown = (7\n% 4\n!= 0)\n%time y = helper.VALUE",
        "%%capture out\nif x:\n    !ls\ntext = '''\n!kept\n'''\nfiles = !ls\nos.path?",
        "%env MODE=b{BATCH}\n%cd data\nimport asyncio\nawait asyncio.sleep(0)",
        "display(text)\nprint(__name__, x, y, os.environ['MODE'], open('x.txt').read())",
    )
    output, outcome = project.launch("work/train.ipynb", settings=["BATCH=2"])
    assert output == "'\\n!kept\\n'\n__main__ True 5 b2 read\n"
    assert outcome["assumptions"] == [
        "Shell lines and magics were skipped: `!touch made   too` (cell 1), "
        "`%matplotlib inline` (cell 1), `%%bash` (cell 2), `%pip install torch` (cell 3), "
        "`!ls` (cell 5) and 1 more."
    ]
    assert not list(project.folder.rglob("made"))


def test_a_traceback_names_the_cell_and_shows_its_line(project):
    project.notebook("train.ipynb", "!ls\ndef f():\n    return 1 / 0", "f()", "print('never')")
    output, outcome = project.launch("train.ipynb")
    assert (output, outcome["ending"]) == ("", "raised")
    assert 'File "train.ipynb, cell 2", line 1' in outcome["traceback"]
    assert 'File "train.ipynb, cell 1", line 3, in f\n    return 1 / 0' in outcome["traceback"]
    assert "trainprobe" not in outcome["traceback"]


def test_colab_and_kaggle_modules_and_a_member_set_in_a_later_cell(project):
    project.notebook(
        "train.ipynb",
        "from google.colab import drive, userdata\ndrive.mount('/content/drive')",
        "from kaggle_secrets import UserSecretsClient\nkey = UserSecretsClient().get_secret('K')",
        "cfg = type('Empty', (), {})()",
        "cfg.rows = 8\nprint(cfg.rows, repr(key))",
    )
    output, outcome = project.launch("train.ipynb", settings=["cfg.rows=2"])
    assert (output, outcome["ending"]) == ("2 ''\n", "finished")


def test_a_notebook_that_can_do_without_colab_does(project):
    project.notebook(
        "a.ipynb", "try:\n    import google.colab\nexcept ImportError:\n    print('no')"
    )
    assert project.launch("a.ipynb")[0] == "no\n"
