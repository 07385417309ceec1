"""How ranks agree and wait for each other, with no collective that one might leave out."""
