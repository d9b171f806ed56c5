"""`nemo-rl import`, which translates a recipe of NVIDIA's NeMo RL into a config of ours.

docs/how-to/import-a-nemo-rl-recipe.md shows its use.

    command.py         the command: translates each key, checks the resulting job, writes it and prints a report
    recipe.py          reads the recipe and the files that it inherits from
    interpolations.py  resolves `${...}`, except for environment variables
    sets.py            finds the recipe's data sets, names them, and gathers their settings into lists
    dataset_kinds.py   NeMo RL's built-in data sets and file formats, with our settings for each
    outcomes.py        what a rule gets and returns, and the simple rules
    table.py           which rule applies to which key
    *_rules.py         the rules that depend on several keys

Throughout, "here" and "ours" mean this project, as opposed to NVIDIA's.
"""
