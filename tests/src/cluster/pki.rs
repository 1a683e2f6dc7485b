//! The control plane's certificates.

use std::net::IpAddr;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey,
};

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

    /// A client's certificate of X.509 version 1 and its key, in PEM. rcgen makes only version 3,
    /// which has two more fields: the version at the start, and the extensions at the end.
    pub(super) fn issue_version_1(&self, user: &str) -> (String, String) {
        let (mut params, key) = (CertificateParams::default(), new_key());
        params.distinguished_name.push(DnType::CommonName, user);
        let modern = params.signed_by(&key, &self.0).expect("sign a certificate");
        let fields = |der: &[u8]| {
            let read =
                |reader: yasna::BERReader| reader.collect_sequence_of(|field| field.read_der());
            yasna::parse_der(der, read).expect("a sequence")
        };
        let sequence = |fields: &[Vec<u8>]| {
            yasna::construct_der(|writer| {
                writer.write_sequence(|writer| {
                    fields
                        .iter()
                        .for_each(|field| writer.next().write_der(field))
                });
            })
        };
        let parts = fields(modern.der());
        let body = sequence(&fields(&parts[0])[1..7]);
        let signature = self.0.key().sign(&body).expect("sign a certificate");
        let signature = yasna::construct_der(|writer| {
            writer.write_bitvec_bytes(&signature, 8 * signature.len())
        });
        let der = sequence(&[body, parts[1].clone(), signature]);
        (
            pem::encode(&pem::Pem::new("CERTIFICATE", der)),
            key.serialize_pem(),
        )
    }
}

pub(super) fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}
