//! The SQL driver's settings, for the libraries that read the logs. It shows them only as a URL.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;

pub struct Credentials {
    pub password: Option<String>,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Credentials {
    /// `names` are the URL's parameters for the authority, the certificate and the key.
    pub fn of(options: &impl ConnectOptions, names: [&str; 3]) -> Credentials {
        let url = options.to_url_lossy();
        let [ca, certificate, key] = names.map(|name| {
            let (_, value) = url.query_pairs().find(|(other, _)| other == name)?;
            value.strip_prefix("file: ").map(PathBuf::from)
        });
        let password = url.password().map(|it| percent_decode_str(it).decode_utf8_lossy().into());
        Credentials { password, ca, identity: certificate.zip(key) }
    }
}
