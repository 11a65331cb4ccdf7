"""The work that is mapped over workers: packing, embedding, graphs and scoring."""
