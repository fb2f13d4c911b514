"""The Debian package and its units, under a real systemd."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from container import ROOT, Container, run, until

BUILD = Path(os.environ["BUILD"])
[PACKAGE] = BUILD.glob(f"gradkv_{os.environ['VERSION']}_*.deb")
[RELEASE] = BUILD.glob("release/gradkv_*.deb")

STEP = "GRADKV_LOG=error /shared/step"
CONFIG = "/etc/gradkv/gradkvd.conf"


@pytest.fixture(scope="session")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The containers have no network, so this also fetches what the packages depend on."""
    folder = tmp_path_factory.mktemp("shared")
    shutil.copy(BUILD / "deb/step", folder)
    shutil.copy(PACKAGE, folder / "gradkv.deb")
    shutil.copy(RELEASE, folder / "release.deb")
    shutil.copy(shutil.which("openssl") or "openssl", folder)
    apt = ["apt-get", "--quiet", "--yes", "--option", f"Dir={ROOT}"]
    needs = [run("dpkg-deb", "--field", package, "Depends") for package in (PACKAGE, RELEASE)]
    run(*apt, "update")
    run(*apt, "--download-only", "--no-install-recommends", "satisfy", *needs)
    return folder


@pytest.fixture
def machine(shared: Path, tmp_path: Path) -> Iterator[Container]:
    container = Container(shared, tmp_path / "console")
    try:
        yield container.await_boot()
        print(container.sh("journalctl --output=cat --unit='gradkvd*'", status=None))
    finally:
        container.close()


def install(machine: Container, name: str = "gradkv") -> None:
    machine.sh(f"apt-get -qy --no-install-recommends --reinstall install /shared/{name}.deb")


def mount_disk(machine: Container, at: str) -> None:
    machine.sh(f"""
        mkdir -p {at}
        mount -t tmpfs -o size=4m,mode=755 disk {at}
        mkdir -m 700 {at}/lost+found
    """)


def show(machine: Container, name: str) -> str:
    return machine.sh(f"systemctl show --value --property={name} gradkvd")


def await_log(machine: Container, text: str, unit: str = "gradkvd") -> None:
    until(lambda: text in machine.sh(f"journalctl --output=cat --unit={unit}"))


def test_lintian_finds_no_error_and_nothing_unhardened() -> None:
    found = run("lintian", "--allow-root", "--fail-on=error", "--display-info", PACKAGE)
    assert "hardening-" not in found


def test_the_copyright_file_names_every_library() -> None:
    text = (BUILD / "deb/debian/gradkv/usr/share/doc/gradkv/copyright").read_text()
    needs = [need.split()[0] for need in run("dpkg-deb", "--field", PACKAGE, "Depends").split(",")]
    assert [need for need in needs if need.startswith("lib") and need not in text] == []


def test_jobs_on_a_data_disk_outlast_a_restart_a_kill_and_a_purge(machine: Container) -> None:
    mount_disk(machine, "/var/lib/gradkv")
    install(machine)
    assert show(machine, "ActiveState") == "inactive"
    machine.sh("systemctl enable --now gradkvd")
    assert machine.sh(f"stat -c %U /proc/{show(machine, 'MainPID')}") == "gradkv"
    assert machine.sh(f"{STEP} checkpoint; {STEP}").split() == ["1", "2"]

    machine.sh("systemctl restart gradkvd")
    assert machine.sh(STEP) == "3"

    machine.sh("systemctl kill --signal=KILL gradkvd")
    until(lambda: show(machine, "NRestarts") == "1" and show(machine, "SubState") == "running")
    assert machine.sh(STEP) == "2"  # from the checkpoint

    machine.sh("apt-get -qy purge gradkv")
    assert show(machine, "ActiveState") == "inactive"
    install(machine)
    machine.sh("systemctl start gradkvd")
    assert machine.sh(STEP) == "3"


def test_a_full_disk_fails_the_checkpoint_and_not_the_unit(machine: Container) -> None:
    mount_disk(machine, "/var/lib/gradkv")
    install(machine)
    machine.sh(f"systemctl start gradkvd; {STEP} checkpoint")
    machine.sh("cat /dev/zero >/var/lib/gradkv/ballast", status=1)
    assert "No space left on device" in machine.sh(f"{STEP} checkpoint", status=1)
    assert "No space left on device" in machine.sh("gradkv status --servers 127.0.0.1")
    machine.sh("systemctl reload gradkvd; rm /var/lib/gradkv/ballast")
    machine.sh(f"{STEP} checkpoint")
    assert show(machine, "NRestarts") == "0"


def test_ranks_beside_the_daemon_know_it_and_need_no_relay(machine: Container) -> None:
    # nspawn covers the kernel's boot id with one of its own, which the unit's /proc would lack.
    machine.sh("umount /proc/sys/kernel/random/boot_id")
    install(machine)
    machine.sh("systemctl start gradkvd")
    log = machine.sh("gradkv run -n 2 --servers 127.0.0.1 -o log=info -- /shared/step")
    assert "shared memory" in log
    assert "shares its host" not in log


def test_reloading_takes_new_keys_and_fails_on_bad_ones(machine: Container) -> None:
    install(machine)
    machine.sh(f"""
        ! type -P kill || exit 1  # procps is not there
        gradkv keygen old >/root/old; gradkv keygen new >/root/new
        install -m 640 -g gradkv /root/old /etc/gradkv/keys
        echo 'keys = keys' >>{CONFIG}
        systemctl start gradkvd
        cat /root/new >/etc/gradkv/keys
        systemctl reload gradkvd
    """)
    await_log(machine, "reloaded")
    machine.sh(f"GRADKV_KEY_FILE=/root/old {STEP}", status=1)
    assert machine.sh(f"GRADKV_KEY_FILE=/root/new {STEP}") == "1"

    machine.sh("chmod 600 /etc/gradkv/keys")
    machine.sh("systemctl reload gradkvd", status=1)
    await_log(machine, "/etc/gradkv/keys: Permission denied")
    assert machine.sh(f"GRADKV_KEY_FILE=/root/new {STEP}") == "2"


@pytest.mark.parametrize(
    ("unit", "name", "config"), [("gradkvd", "gradkv", "gradkvd"), ("gradkvd@a", "gradkv-a", "a")]
)
def test_a_unit_with_credentials_starts_reloads_and_restarts(
    machine: Container, unit: str, name: str, config: str
) -> None:
    mount_disk(machine, f"/var/lib/{name}")
    install(machine)
    step = f"GRADKV_KEY_FILE=/etc/credstore/{name}.keys {STEP}"
    machine.sh(f"""
        printf '%s\\n' 'data-dir = /var/lib/{name}' 'keys = %d/{name}.keys' \\
            'tls-cert = %d/{name}.crt' 'tls-key = %d/{name}.key' >/etc/gradkv/{config}.conf
        install -d -m 700 /etc/credstore
        cd /etc/credstore
        gradkv keygen >{name}.keys
        /shared/openssl req -config /dev/null -x509 -newkey ed25519 -nodes -subj /CN=server \\
            -keyout {name}.key -out {name}.crt
        systemctl start {unit}
        systemctl reload {unit}
    """)
    await_log(machine, "reloaded: TLS 1.3 with pre-shared keys", unit)
    assert machine.sh(step) == "1"

    machine.sh(f"gradkv keygen >/etc/credstore/{name}.keys")
    machine.sh(step, status=1)
    machine.sh(f"systemctl restart {unit}; systemctl reload {unit}")
    assert machine.sh(step) == "2"


@pytest.mark.parametrize("disk", [False, True], ids=["plain", "disk"])
def test_an_upgrade_keeps_the_releases_daemon_and_data(machine: Container, disk: bool) -> None:
    if disk:
        mount_disk(machine, "/var/lib/private/gradkv")  # the only place where it could have one
    install(machine, "release")
    machine.sh(f"systemctl start gradkvd; {STEP} checkpoint")
    pid = show(machine, "MainPID")

    install(machine)
    machine.sh("test -e /usr/share/gradkv/alerts.yml; systemctl reload gradkvd")
    assert show(machine, "MainPID") == pid
    machine.sh("systemctl restart gradkvd")
    await_log(machine, "job 'steps' is loaded")
    assert machine.sh(STEP) == "2"
    if disk:
        return

    machine.sh("""
        systemctl stop gradkvd
        rm /etc/systemd/system/gradkvd.service.d/gradkv-private.conf
        systemctl daemon-reload
        systemctl start gradkvd
        test ! -L /var/lib/gradkv
    """)
    assert machine.sh(STEP) == "3"
