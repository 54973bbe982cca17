"""The served page: who may see it, its URL and its run picker."""
