"""The command that reports on this machine's devices."""


def list_devices() -> None:
    """Test and time the processor and each GPU, in a form to paste into a bug report."""
    from gpusearch.backends.diagnostics import describe_devices

    for line in describe_devices():
        print(line, flush=True)
