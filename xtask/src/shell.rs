//! Running commands, as the user or as root.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, ensure};
use nix::unistd::Uid;

/// Where distributions put the networking programs; often not on a user's `PATH`.
const ADMIN_PATH: &str = ":/usr/local/sbin:/usr/sbin:/sbin";

/// Announces a step.
pub fn step(what: impl Display) {
    eprintln!("==> {what}");
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", name(command)))?;
    ensure!(status.success(), "{} failed ({status})", name(command));
    Ok(())
}

/// Replaces this process with a command, whose exit status becomes ours. Returns only on failure.
pub fn hand_over(command: &mut Command) -> Error {
    Error::from(command.exec()).context(format!("cannot run {}", name(command)))
}

/// Runs a command and returns its standard output.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {}", name(command)))?;
    ensure!(
        output.status.success(),
        "{} failed ({})",
        name(command),
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// A command that runs as root, through sudo if need be, with `variables` set.
pub fn as_root(program: impl AsRef<OsStr>, variables: &[(&str, OsString)]) -> Command {
    let path = [("PATH", admin_path())];
    let variables = path.iter().chain(variables);
    if Uid::effective().is_root() {
        let mut command = Command::new(program);
        command.envs(variables.cloned());
        return command;
    }
    // sudo clears the environment.
    let mut command = Command::new("sudo");
    let assignments =
        variables.map(|(name, value)| [name.as_ref(), value.as_os_str()].join(OsStr::new("=")));
    command.arg("env").args(assignments).arg(program);
    command
}

/// Whether [`as_root`] would find a program.
pub fn is_installed(program: &str) -> bool {
    env::split_paths(&admin_path()).any(|folder| folder.join(program).is_file())
}

fn admin_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(ADMIN_PATH);
    path
}

fn name(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    format!(
        "`{}`",
        words.collect::<Vec<_>>().join(OsStr::new(" ")).display()
    )
}
