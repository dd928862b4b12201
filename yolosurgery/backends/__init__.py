"""Other runtimes and packages. Each is imported only when it is used."""
