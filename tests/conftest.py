"""A file whose tests were all skipped is reported as skipped by `make check`, not as passed."""

AUTOMAKE_SKIP = 77


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == 0 and reporter and "passed" not in reporter.stats:
        session.exitstatus = AUTOMAKE_SKIP
