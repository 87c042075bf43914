"""Headless Chromium, kept off the network."""

import shutil

import pytest
from selenium import webdriver

FLAGS = [
    "--headless",
    "--no-sandbox",  # it will not start as root otherwise
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def start_chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not binary or not driver:
        pytest.fail("These tests need Chromium and its driver. On Debian: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))  # with no path, selenium would download one


@pytest.fixture(scope="session")
def chromium():
    with start_chromium() as browser:
        yield browser
