"""Runs, audits and converts NONMEM control streams, which `monro.frontends.nonmem` reads."""
