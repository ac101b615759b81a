"""Small factorizations outside any loop, with what works on their matrices lane by lane."""
