"""Stage 2: facts about a loop. An analysis changes nothing and raises nothing."""
