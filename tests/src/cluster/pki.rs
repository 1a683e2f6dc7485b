//! The control plane's certificates.

use std::net::IpAddr;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::network::SERVICES;

pub(super) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(super) fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "lab");
        Self(CertifiedIssuer::self_signed(params, new_key()).expect("sign the CA"))
    }

    pub(super) fn certificate(&self) -> String {
        self.0.pem()
    }

    /// A certificate and its key, in PEM. Like kubeadm's, it names one apiserver and the Service.
    pub(super) fn issue(&self, address: IpAddr) -> (String, String) {
        let names = [
            address.to_string(),
            SERVICES.host(1).v4.to_string(),
            "kubernetes".to_owned(),
            "kubernetes.default".to_owned(),
            "kubernetes.default.svc".to_owned(),
        ];
        let key = new_key();
        let certificate = CertificateParams::new(names)
            .and_then(|params| params.signed_by(&key, &self.0))
            .expect("sign a certificate");
        (certificate.pem(), key.serialize_pem())
    }
}

pub(super) fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}
