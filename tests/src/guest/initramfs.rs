//! The virtual machine's only file system: a series of archives, which the kernel unpacks in turn.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::{NamedTempFile, TempDir};

use crate::system::tool;

/// Does what installing the packages and booting a distribution would.
const BOOT: &str = "#!/bin/dash
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/applets
busybox mkdir -p /applets /proc /sys /dev /run /tmp /var/log
/bin/busybox --install -s /applets
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -sf dash /bin/sh
ln -s /run /var/run
for program in iptables ip6tables; do
    for action in '' -save -restore; do ln -s xtables-nft-multi /usr/sbin/$program$action; done
done
echo root:x:0:0::/:/bin/sh > /etc/passwd
echo 127.0.0.1 localhost > /etc/hosts
# A read makes the kernel gather entropy, for which a poll would wait in vain.
head -c 1 /dev/random > /dev/null
modprobe -a br_netfilter tun virtio_pci virtio_net
";

pub(super) struct Initramfs {
    archive: NamedTempFile,
    own_files: TempDir,
}

impl Initramfs {
    pub(super) fn new() -> Self {
        Self {
            archive: NamedTempFile::new().expect("make a file"),
            own_files: TempDir::new().expect("make a folder"),
        }
    }

    /// Adds what a folder holds, apart from what no test reads.
    pub(super) fn add_tree(&mut self, folder: &Path) {
        let pack = r#"find . | grep -Ev '^./(boot|usr/share/(doc|man|locale))' | "$0" cpio -o -H newc >> "$1""#;
        let mut shell = Command::new("sh");
        shell
            .args(["-c", pack])
            .arg(tool("busybox"))
            .arg(self.archive.path());
        crate::output_of(shell.current_dir(folder), "").unwrap_or_else(|error| panic!("{error}"));
    }

    pub(super) fn add_file(&self, path: &str, source: &Path) {
        fs::copy(source, self.place(path))
            .unwrap_or_else(|error| panic!("cannot copy {}: {error}", source.display()));
    }

    pub(super) fn add_text(&self, path: &str, text: &str) {
        fs::write(self.place(path), text).expect("write a file");
    }

    /// Where to put a file so that the machine has it at `path`.
    fn place(&self, path: &str) -> PathBuf {
        let path = self.own_files.path().join(path);
        fs::create_dir_all(path.parent().expect("a file is in a folder")).expect("make a folder");
        path
    }

    /// Adds an init that boots, runs `script` and powers off.
    pub(super) fn finish(mut self, script: &str) -> NamedTempFile {
        let folder = self.own_files.path().to_owned();
        let init = folder.join("init");
        fs::write(&init, format!("{BOOT}{script}\npoweroff -f\n"))
            .and_then(|()| fs::set_permissions(&init, Permissions::from_mode(0o755)))
            .expect("write the init");
        self.add_tree(&folder);
        self.archive
    }
}
