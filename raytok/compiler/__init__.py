"""Decides what a tokenizer means: its steps, regex automata, Unicode data and safe cuts."""
