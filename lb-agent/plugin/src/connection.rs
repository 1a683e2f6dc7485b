//! Reaching the apiserver, with the flags that kubectl has for it.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::error::describe;

#[derive(Args)]
pub struct Connection {
    /// The kubeconfig file [default: those in $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// The namespace of the Services that are asked about
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
}

impl Connection {
    /// Also returns the apiserver's URL.
    pub async fn open(&self) -> Result<(Client, String)> {
        let mut config = self.config().await?;
        if let Some(user) = &self.impersonate {
            config.auth_info.impersonate = Some(user.clone());
        }
        // Retries would use up the time, and then hide what the apiserver said.
        config.default_retry = false;
        let url = config.cluster_url.to_string();
        let plugin = (config.auth_info.exec.as_ref()).and_then(|exec| exec.command.clone());
        let failure = match plugin {
            Some(plugin) => format!("cannot get credentials from {plugin}"),
            None => "cannot use the kubeconfig's credentials".to_owned(),
        };
        // It waits for the credential plugin, which must not stop the clock.
        let client = tokio::task::spawn_blocking(|| Client::try_from(config)).await?;
        Ok((client.map_err(describe).context(failure)?, url))
    }

    async fn config(&self) -> Result<Config> {
        let paths = self.paths();
        if paths.is_empty() {
            // Like kubectl, it then uses the service account of the pod that it runs in.
            let advice = "there is no kubeconfig; name one with --kubeconfig or $KUBECONFIG";
            return Config::incluster().map_err(|_| anyhow!(advice));
        }
        let mut all = Kubeconfig::default();
        for path in paths {
            all = all.merge(read(&path)?)?;
        }
        let contexts = all.contexts.iter().map(|it| &it.name);
        expect(
            "context",
            self.context.as_ref().or(all.current_context.as_ref()),
            contexts,
        )?;
        expect(
            "cluster",
            self.cluster.as_ref(),
            all.clusters.iter().map(|it| &it.name),
        )?;
        expect(
            "user",
            self.user.as_ref(),
            all.auth_infos.iter().map(|it| &it.name),
        )?;
        let options = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        let config = Config::from_custom_kubeconfig(all, &options).await;
        config.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
    }

    /// Only a file that the flag names has to exist.
    fn paths(&self) -> Vec<PathBuf> {
        if let Some(path) = &self.kubeconfig {
            return vec![path.clone()];
        }
        let mut paths = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => Vec::from_iter(env::split_paths(&list)),
            None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
        };
        paths.retain(|path| path.exists());
        paths
    }
}

fn read(path: &Path) -> Result<Kubeconfig> {
    Kubeconfig::read_from(path).map_err(|error| match error {
        // Its text quotes the file, which may hold a token.
        KubeconfigError::Parse(error) => {
            let line = error.location().map(|at| format!(" at line {}", at.line()));
            anyhow!(
                "{} is no valid kubeconfig{}",
                path.display(),
                line.unwrap_or_default()
            )
        }
        error => anyhow!("{error}"),
    })
}

fn expect<'a>(
    kind: &str,
    wanted: Option<&String>,
    mut names: impl Iterator<Item = &'a String>,
) -> Result<()> {
    if let Some(wanted) = wanted {
        ensure!(
            names.any(|name| name == wanted),
            "the kubeconfig has no {kind} named {wanted}"
        );
    }
    Ok(())
}
