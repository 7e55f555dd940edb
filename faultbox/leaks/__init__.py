"""One detector for each category of leak: observations in, findings out."""
