"""`Task`, `fit` and the modules that implement them."""
