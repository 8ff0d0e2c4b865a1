from lagkernels.utils.seeds import list_seeds, summarize_scores


def test_list_seeds_counts_from_the_first_seed():
    assert list(list_seeds(5, 3)) == [5, 6, 7]


def test_summary_has_the_sample_standard_deviation():
    summary = summarize_scores([1.0, 2.0, 3.0])
    assert (summary, f"{summary:.2f}") == ((2, 1), "2.00 ± 1.00")


def test_summary_of_one_score_has_no_standard_deviation():
    summary = summarize_scores([0.5])
    assert (summary, f"{summary:.2f}") == ((0.5, None), "0.50")
