//! The virtual machine's only file system.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use lb_tests::tool;
use tempfile::TempDir;

pub struct Initramfs {
    folder: TempDir,
    /// In the order of loading.
    modules: Vec<String>,
}

impl Initramfs {
    pub fn new() -> Self {
        Self {
            folder: TempDir::new().unwrap(),
            modules: Vec::new(),
        }
    }

    /// Adds `/bin/<name>`, and the libraries that it needs.
    pub fn add_program(&self, name: &str, program: &Path) {
        self.copy(program, &format!("bin/{name}"));
        let libraries = Command::new("ldd")
            .arg(program)
            .output()
            .expect("run ldd")
            .stdout;
        let libraries = String::from_utf8(libraries).unwrap();
        for library in libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            self.copy(Path::new(library), &library[1..]);
        }
    }

    /// Adds a module from somewhere under `kernel`, after those that it depends on.
    pub fn add_module(&mut self, kernel: &Path, name: &str) {
        if self.modules.iter().any(|added| added == name) {
            return;
        }
        let path = find(kernel, &format!("{name}.ko"))
            .unwrap_or_else(|| panic!("there is no module {name}"));
        let module = fs::read(&path).unwrap();
        let depends = module
            .split(|&byte| byte == 0)
            .find_map(|field| field.strip_prefix(b"depends="));
        for dependency in str::from_utf8(depends.unwrap_or_default())
            .unwrap()
            .split_terminator(',')
        {
            self.add_module(kernel, dependency);
        }
        self.copy(&path, &format!("modules/{name}.ko"));
        self.modules.push(name.to_owned());
    }

    /// Packs it, with an init that sets the system up, runs `script` and powers off.
    pub fn write(self, script: &str, archive: &Path) {
        let busybox = tool("busybox");
        self.copy(&busybox, "busybox");
        let init = format!(
            "#!/busybox sh
             /busybox mkdir -p /proc /sys /dev /run /tmp
             /busybox mount -t proc proc /proc
             /busybox mount -t sysfs sysfs /sys
             /busybox mount -t devtmpfs devtmpfs /dev
             /busybox mount -t cgroup2 cgroup2 /sys/fs/cgroup
             for module in {}; do /busybox insmod /modules/$module.ko; done
             export PATH=/bin
             {script}
             /busybox poweroff -f\n",
            self.modules.join(" ")
        );
        let root = self.folder.path();
        fs::write(root.join("init"), init).unwrap();
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755)).unwrap();

        let mut pack = Command::new("sh");
        pack.args(["-c", r#"find . | "$0" cpio -o -H newc"#])
            .arg(busybox)
            .current_dir(root);
        let packed = pack
            .stdout(File::create(archive).unwrap())
            .output()
            .unwrap();
        assert!(packed.status.success(), "{packed:?}");
    }

    fn copy(&self, from: &Path, to: &str) {
        let to = self.folder.path().join(to);
        fs::create_dir_all(to.parent().unwrap())
            .and_then(|()| fs::copy(from, &to))
            .unwrap_or_else(|error| panic!("cannot copy {}: {error}", from.display()));
    }
}

/// The first file under `folder` whose name starts so.
pub fn find(folder: &Path, prefix: &str) -> Option<PathBuf> {
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| {
        if entry.file_type().ok()?.is_dir() {
            return find(&entry.path(), prefix);
        }
        entry
            .file_name()
            .to_str()?
            .starts_with(prefix)
            .then(|| entry.path())
    })
}
