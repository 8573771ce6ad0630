"""What a trial learns from a script's `trainshape:` lines."""

import pytest

from trainshape.trials.figures import Figures, figures_in


@pytest.mark.parametrize(
    ("log", "figures"),
    [
        (b"", Figures(None)),
        (b"max_seq_len=9\ntrainshape: job 7 meets at n1:20007\n", Figures(None)),
        (b"trainshape: max_seq_len=64", Figures(64)),
        (b"\xef\xbb\xbftrainshape: max_seq_len=64\r\n\r\n\xff\n", Figures(64)),
        (b"50%\r[rank1]: \x1b[1mtrainshape: step=3,\tmax_seq_len=64.0\x1b[0m\n", Figures(64)),
        (
            b"trainshape: max_seq_len=64 peak_memory_bytes=5 tokens_per_second_per_accelerator=9\n"
            b"trainshape: max_seq_len=8 peak_memory_bytes=7e9\n"
            b"trainshape: tokens_per_second_per_accelerator=2.5\n",
            Figures(64, 7_000_000_000, 2.5),
        ),
    ],
)
def test_figures_are_read_from_any_rank_and_any_place_in_a_line(log, figures, tmp_path):
    (tmp_path / "log").write_bytes(log)
    assert figures_in(tmp_path / "log") == figures


@pytest.mark.parametrize("value", ["", "None", "nan", "inf", "-1", "1e99", "9" * 5000, "[64]"])
def test_a_length_that_cannot_be_read_is_not_taken_for_the_context(value, tmp_path):
    (tmp_path / "log").write_text(f"trainshape: max_seq_len={value} peak_memory_bytes={value}\n")
    assert figures_in(tmp_path / "log") == Figures(0)
