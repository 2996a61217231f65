from whynan.report.build import merged_notes


def test_ranks_that_say_the_same_in_other_numbers_are_heard_once():
    notes = [["The loss rose to 14.4.", "The loss rose to 2e+03."], ["The loss rose to 13.7.", "No room in disk2."]]
    assert merged_notes([*notes, ["No room in disk3."]]) == [*notes[0], "No room in disk2.", "No room in disk3."]
