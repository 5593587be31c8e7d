"""The system's own Chromium and Firefox, started so that they cannot reach any host."""

import os
import shutil

_PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
BROWSERS = tuple(_PROGRAMS)


def find_browser(name):
    return next(filter(None, map(shutil.which, _PROGRAMS[name])), None)


def launch(playwright, name):
    """Playwright turns off most background traffic. The rest stops because no name resolves and no proxy is used."""
    path = find_browser(name)
    if name == "chromium":
        arguments = ["--host-resolver-rules=MAP * ^NOTFOUND", "--no-proxy-server", "--disable-quic"]
        return playwright.chromium.launch(executable_path=path, args=arguments)
    # This channel drives an ordinary Firefox through WebDriver BiDi, where the default needs Playwright's own build.
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=path,
        firefox_user_prefs={
            "browser.sessionhistory.max_total_viewers": 0,  # Back loads the page again. Playwright needs that.
            "network.dns.disabled": True,
            "network.proxy.type": 0,
            "services.settings.server": "data:,#remote-settings-dummy/v1",
        },
        env={**os.environ, "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"},
    )
