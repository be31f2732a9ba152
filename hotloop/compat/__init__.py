"""The private APIs of other libraries that hotloop uses because no public one serves.

Each fails loudly if its library removes it, and has a test of the behavior that hotloop relies on.
Inductor and the collectives are apart from the rest of torch, because they are slow to import.
"""
