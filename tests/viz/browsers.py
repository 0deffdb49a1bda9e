"""Headless Chromium and Firefox, for the explorer's tests, its benchmark and its screenshots."""

import os
import shutil

PROGRAMS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox-esr", "firefox"), "geckodriver"),
}
QUIET_CHROMIUM = "gpu", "quic", "background-networking", "component-update", "sync"
QUIET_FIREFOX = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "services.settings.server": "data:,",
}


def find(name):
    """The paths of a browser and of its driver. Either may be None."""
    programs, driver = PROGRAMS[name]
    return next(filter(None, map(shutil.which, programs)), None), shutil.which(driver)


def launch(name, width=1280, height=800):
    """A Selenium driver, whose pages are ``width`` by ``height``."""
    from selenium import webdriver

    program, driver = find(name)
    if name == "chromium":
        options = webdriver.ChromeOptions()
        flags = ["--headless", "--no-first-run", *(f"--disable-{x}" for x in QUIET_CHROMIUM)]
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        for flag in flags + ["--no-sandbox"] * as_root:
            options.add_argument(flag)
        options.binary_location = program
        browser = webdriver.Chrome(options, webdriver.ChromeService(driver))
    else:
        options = webdriver.FirefoxOptions()
        options.add_argument("--headless")
        for preference in QUIET_FIREFOX.items():
            options.set_preference(*preference)
        options.binary_location = program
        environment = os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}  # to heed the last of them
        browser = webdriver.Firefox(options, webdriver.FirefoxService(driver, env=environment))
    browser.set_window_size(width, height)
    inner = browser.execute_script("return [innerWidth, innerHeight]")
    browser.set_window_size(2 * width - inner[0], 2 * height - inner[1])
    return browser


def visit(browser, path):
    """Open the explorer at ``path``, and wait until it has started."""
    browser.get(path.as_uri())
    wait_for_explorer(browser)


def wait_for_explorer(browser):
    problem = browser.execute_async_script(
        """const done = arguments[0], excuse = document.getElementById("excuse");
        (function poll() {
          if (document.body.dataset.ready) done(null);
          else if (excuse.textContent.includes("could not")) done(excuse.textContent);
          else setTimeout(poll, 5);
        })();"""
    )
    assert problem is None, problem
