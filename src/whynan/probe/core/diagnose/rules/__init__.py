"""From recorded facts to a cause. `table` lists the rules in order, and the other files group them by evidence."""
