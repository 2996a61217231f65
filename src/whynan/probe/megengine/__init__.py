"""The MegEngine adapter: GradManager loops, recorded and replayed op by op."""
