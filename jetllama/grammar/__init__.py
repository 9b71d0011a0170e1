"""JSON schemas as llguidance grammars, in which an object's keys may come in any order."""
