"""Programs that were written against a release still compile."""

import shutil
import subprocess
import tomllib


def test_the_public_api_has_no_breaking_change(release, today):
    # Left to the version numbers, it would allow any break once 0.1 becomes 0.2.
    command = ["cargo-semver-checks", "semver-checks", "--release-type", "minor"]
    subprocess.run([*command, "--baseline-rustdoc", release.api, "--current-rustdoc", today.api], check=True)


def test_every_cargo_feature_is_kept(release, today):
    before, now = (
        tomllib.loads((version.source / "Cargo.toml").read_text())["features"] for version in (release, today)
    )
    assert before.keys() <= now.keys()
    assert set(before["default"]) <= set(now["default"])


def test_the_released_examples_compile_unchanged(release, today):
    crate = release.built / "user"
    shutil.copytree(release.source / "examples", crate / "examples", dirs_exist_ok=True)
    shutil.copy(today.source / "Cargo.lock", crate)
    (crate / "Cargo.toml").write_text(f"""
[workspace]

[package]
name = "user"
edition = "2024"

[dependencies]
headlet = {{ path = "{today.source}" }}
tempfile = "3"

[profile.dev]
debug = false
""")
    subprocess.run(["cargo", "check", "--quiet", "--examples"], cwd=crate, check=True)
