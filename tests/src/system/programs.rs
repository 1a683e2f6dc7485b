//! Where the programs that the lab runs are found.

use std::env;
use std::path::{self, PathBuf};

/// The agent under test: `$LAB_AGENT`, or else the one that was built with this program.
pub fn agent_binary() -> PathBuf {
    let given = |path| existing(PathBuf::from(path), "unset LAB_AGENT");
    env::var_os("LAB_AGENT").map_or_else(|| own_binary("lb-agent"), given)
}

/// A pinned program from the tool cache.
pub fn tool(name: &str) -> PathBuf {
    let var = |name| env::var_os(name).map(PathBuf::from);
    let cache = var("HOLDFAST_CACHE")
        .or_else(|| Some(var("XDG_CACHE_HOME")?.join("holdfast")))
        .or_else(|| Some(var("HOME")?.join(".cache/holdfast")))
        .expect("HOLDFAST_CACHE or HOME is set");
    existing(cache.join("bin").join(name), "cargo xtask setup")
}

/// A binary of this workspace. Cargo puts those one folder above the test binaries.
pub(crate) fn own_binary(name: &str) -> PathBuf {
    let mut folder = env::current_exe().expect("find this executable");
    folder.pop();
    if folder.ends_with("deps") {
        folder.pop();
    }
    existing(folder.join(name), "cargo xtask test")
}

fn existing(path: PathBuf, cure: &str) -> PathBuf {
    assert!(path.exists(), "{} is missing: run `{cure}`", path.display());
    path::absolute(path).expect("find the working directory")
}
