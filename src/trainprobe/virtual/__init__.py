"""The virtual GPU. The only package that may use private torch APIs."""
