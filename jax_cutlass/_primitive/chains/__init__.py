"""The primitive behind chained products, with its rules and its lowering."""
