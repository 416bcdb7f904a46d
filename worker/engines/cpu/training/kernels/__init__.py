"""The kernels that only training needs."""
