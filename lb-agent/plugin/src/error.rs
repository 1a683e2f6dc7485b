//! The errors of kube-rs, in words that name the cause and hold no secret.

use anyhow::anyhow;
use kube::client::AuthError;

pub fn describe(error: kube::Error) -> anyhow::Error {
    let error = match error {
        kube::Error::Api(status) => return anyhow!("{} (status {})", status.message, status.code),
        error => anyhow::Error::new(error),
    };
    // These quote what a credential plugin has printed.
    let of_plugin = error.chain().find_map(|cause| match cause.downcast_ref()? {
        AuthError::AuthExecRun { out, .. } => Some(anyhow!(
            "the credential plugin has failed with {}",
            out.status
        )),
        AuthError::AuthExecParse(_) => Some(anyhow!(
            "the credential plugin has printed no valid credential"
        )),
        _ => None,
    });
    // Each of the outer causes only repeats the next.
    of_plugin.unwrap_or_else(|| anyhow!("{}", error.root_cause()))
}
