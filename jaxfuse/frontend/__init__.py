"""Where jaxfuse meets JAX: the decorator, its primitive and its lowering."""
