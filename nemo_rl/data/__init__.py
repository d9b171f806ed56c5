"""From files and hub data sets to tokenised prompts and examples."""
