//! From a URL to what rclone needs: a backend, a path, and where the user's credentials are.

use serde::{Deserialize, Serialize};

use super::stores;
use crate::model::error::Result;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    pub url: String,
    /// Such as `:s3:`, or `name:` for one that the user has configured.
    pub backend: String,
    pub path: String,
    /// Each is set unless the user has set it.
    pub defaults: Vec<(String, String)>,
    /// Each replaces the user's. An empty value removes it.
    pub overrides: Vec<(String, String)>,
    /// The same, to reach a public bucket without credentials.
    pub anonymous: Vec<(String, String)>,
    /// Each gets the value of another variable, which is a secret and so is not stored.
    #[serde(default)]
    pub borrowed: Vec<(String, String)>,
}

/// What the user's environment and home hold.
pub trait Credentials {
    fn variable(&self, name: &str) -> Option<String>;
    fn file(&self, path: &str) -> Option<String>;
    /// Whether rclone has a remote of this name.
    fn has_remote(&self, name: &str) -> Result<bool>;
}

const AZURE: &str = ".blob.core.windows.net/";

/// Without its query and its user, which may be credentials.
pub fn shown(url: &str) -> &str {
    let url = url.split('?').next().unwrap_or(url);
    url.rsplit_once('@').filter(|_| url.starts_with("http")).map_or(url, |(_, rest)| rest)
}

pub(super) fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

impl Remote {
    pub fn of(url: &str, user: &impl Credentials) -> Result<Self> {
        let (scheme, path) = url.split_once("://").unwrap_or_default();
        let path = path.trim_end_matches('/');
        let plain = Self { url: url.into(), backend: format!(":{scheme}:"), path: path.into(), ..Self::default() };
        Ok(match scheme {
            "http" | "https" => match path.split_once(AZURE).filter(|_| !path.contains('?')) {
                Some((account, path)) => Self { path: path.into(), ..plain }.on_azure(Some(account.into()), user),
                None => {
                    let overrides = pairs([("RCLONE_HTTP_URL", url)]);
                    Self { backend: ":http:".into(), path: String::new(), overrides, ..plain }
                }
            },
            _ if user.has_remote(scheme)? => Self { backend: format!("{scheme}:"), ..plain },
            "az" | "azure" => plain.on_azure(user.variable("AZURE_STORAGE_ACCOUNT"), user),
            "gs" | "gcs" => Self {
                backend: ":gcs:".into(),
                defaults: pairs([("RCLONE_GCS_ENV_AUTH", "true"), ("RCLONE_GCS_BUCKET_POLICY_ONLY", "true")]),
                anonymous: pairs([("RCLONE_GCS_ENV_AUTH", "false"), ("RCLONE_GCS_ANONYMOUS", "true")]),
                ..plain
            },
            _ if stores::speaks_s3(scheme) => stores::locate(scheme, plain, user)?,
            _ => plain,
        })
    }

    fn on_azure(self, account: Option<String>, user: &impl Credentials) -> Self {
        // The az command reads these two, and rclone does not.
        let is_keys_account = user.variable("AZURE_STORAGE_ACCOUNT").is_none_or(|named| Some(named) == account);
        let has_key = is_keys_account && user.variable("AZURE_STORAGE_KEY").is_some();
        let borrowed = if has_key { pairs([("RCLONE_AZUREBLOB_KEY", "AZURE_STORAGE_KEY")]) } else { Vec::new() };
        // It would beat any key.
        let has_own =
            ["KEY", "SAS_URL"].iter().any(|name| user.variable(&format!("RCLONE_AZUREBLOB_{name}")).is_some());
        let mut defaults = pairs([("RCLONE_AZUREBLOB_ENV_AUTH", if has_key || has_own { "false" } else { "true" })]);
        defaults.extend(account.map(|account| ("RCLONE_AZUREBLOB_ACCOUNT".into(), account)));
        let anonymous = pairs([("RCLONE_AZUREBLOB_ENV_AUTH", "false"), ("RCLONE_AZUREBLOB_KEY", "")]);
        Self { backend: ":azureblob:".into(), defaults, anonymous, borrowed, ..self }
    }

    /// The same for two mounts of one folder, and unlike that of its namesake on another server.
    pub fn address(&self) -> String {
        let server = self.defaults.iter().find(|(name, _)| name.ends_with("_ENDPOINT") || name.ends_with("_ACCOUNT"));
        format!("{} {}", server.map_or("", |(_, server)| server), self.target())
    }

    /// As rclone's arguments name it.
    pub fn target(&self) -> String {
        format!("{}{}", self.backend, self.path)
    }
}

/// Whether it means something without a remote or a backend of that name.
pub fn is_built_in(scheme: &str) -> bool {
    ["http", "https", "az", "azure", "gs", "gcs"].contains(&scheme) || stores::speaks_s3(scheme)
}

pub fn is_azure(url: &str) -> bool {
    url.starts_with("az://") || url.starts_with("azure://") || (url.contains(AZURE) && !url.contains('?'))
}

/// It is fetched by its URL, in every mode. Only a URL that ends in a slash lists others.
pub fn is_web_file(url: &str) -> bool {
    (url.starts_with("http://") || url.starts_with("https://")) && !is_azure(url) && !url.ends_with('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Variables, files and remotes, all by name.
    struct Having(&'static [(&'static str, &'static str)]);

    impl Credentials for Having {
        fn variable(&self, name: &str) -> Option<String> {
            self.0.iter().chain(&[("HOME", "/h")]).find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        }

        fn file(&self, path: &str) -> Option<String> {
            self.variable(path)
        }

        fn has_remote(&self, name: &str) -> Result<bool> {
            Ok(self.variable(name).is_some())
        }
    }

    fn value<'a>(remote: &'a Remote, name: &str) -> Option<&'a str> {
        remote.overrides.iter().chain(&remote.defaults).find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    #[test]
    fn urls_become_backends_and_paths() {
        let user = Having(&[("AWS_ENDPOINT_URL", "http://store"), ("lab", "")]);
        for (url, target) in [
            ("s3://b/p/", ":s3:b/p"),
            ("gs://b", ":gcs:b"),
            ("oci://b@us-sanjose-1/p", ":s3:b/p"),
            ("cos://us-east/b", ":s3:b"),
            ("https://me.blob.core.windows.net/c/p", ":azureblob:c/p"),
            ("https://example.org/data/", ":http:"),
            ("lab://b/p", "lab:b/p"),
            ("b2://b", ":b2:b"),
        ] {
            assert_eq!(Remote::of(url, &user).unwrap().target(), target);
        }
    }

    #[test]
    fn another_store_has_its_own_endpoint_and_keys_and_never_amazons() {
        let user = Having(&[
            ("/h/.cloudflare/accountid", "abc\r\n"),
            ("/h/.cloudflare/r2.credentials", "[r2]\r\naws_access_key_id = k\r\n"),
            ("/h/.aws/config", "[default]\nregion = x\n[profile nebius]\nendpoint_url = https://n\n"),
        ]);
        let r2 = Remote::of("r2://b", &user).unwrap();
        assert_eq!(value(&r2, "RCLONE_S3_ENDPOINT"), Some("https://abc.r2.cloudflarestorage.com"));
        assert_eq!((value(&r2, "AWS_PROFILE"), value(&r2, "AWS_ACCESS_KEY_ID")), (Some("r2"), Some("")));
        assert_eq!(value(&Remote::of("nebius://b", &user).unwrap(), "RCLONE_S3_ENDPOINT"), Some("https://n"));
        assert_eq!(value(&Remote::of("s3://b", &user).unwrap(), "RCLONE_S3_ENDPOINT"), None);
        let in_eu = Having(&[
            ("/h/.cloudflare/accountid", "abc"),
            ("/h/.cloudflare/r2.config", "[r2]\nendpoint_url = https://eu"),
        ]);
        assert_eq!(value(&Remote::of("r2://b", &in_eu).unwrap(), "RCLONE_S3_ENDPOINT"), Some("https://eu"));
        assert!(Remote::of("oci://b", &user).unwrap_err().to_string().contains("~/.oci/s3.credentials"));
    }

    #[test]
    fn each_store_is_signed_for_its_region_and_addressed_in_its_style() {
        let user = Having(&[
            ("AWS_REGION", "eu-west-3"),
            ("/h/.cloudflare/accountid", "abc"),
            ("/h/.coreweave/cw.credentials", "[cw]\naws_access_key_id = k"),
            ("/h/.aws/config", "[profile nebius]\nendpoint_url = https://storage.eu-north1.nebius.cloud:443"),
            ("/h/.oci/s3.config", "[profile oci]\nendpoint_url = https://n.compat.objectstorage.uk-london-1.example"),
            ("/h/.vastdata/vastdata.config", "[profile vastdata] # ours\nendpoint_url = https://vast"),
        ]);
        for (url, region, path_style) in [
            ("s3://b", "eu-west-3", None),
            ("r2://b", "auto", None),
            ("cw://b", "auto", Some("false")),
            ("nebius://b", "eu-north1", None),
            ("oci://b@uk-london-1", "uk-london-1", None),
            ("vastdata://b", "auto", None),
            ("cos://jp-tok/b", "jp-tok", None),
        ] {
            let remote = Remote::of(url, &user).unwrap();
            let found = ["RCLONE_S3_REGION", "RCLONE_S3_FORCE_PATH_STYLE"].map(|name| value(&remote, name));
            assert_eq!(found, [Some(region), path_style], "{url}");
        }
        assert_eq!(value(&Remote::of("cw://b", &user).unwrap(), "RCLONE_S3_ENDPOINT"), Some("https://cwobject.com"));
        let hosted = Having(&[("AWS_ENDPOINT_URL", "https://vhcompat.objectstorage.uk-london-1.example")]);
        assert_eq!(value(&Remote::of("oci://b", &hosted).unwrap(), "RCLONE_S3_FORCE_PATH_STYLE"), Some("false"));
        assert!(Remote::of("oci://b@us-ashburn-1", &user).unwrap_err().to_string().contains("uk-london-1"));
        assert!(Remote::of("cos://bucket", &user).unwrap_err().to_string().contains("cos://REGION/BUCKET"));
    }

    #[test]
    fn awss_certificates_go_to_rclone_by_its_own_name() {
        let remote = Remote::of("s3://b", &Having(&[("AWS_CA_BUNDLE", "/ca.pem")])).unwrap();
        assert_eq!((value(&remote, "RCLONE_CA_CERT"), value(&remote, "AWS_CA_BUNDLE")), (Some("/ca.pem"), Some("")));
    }

    #[test]
    fn azures_key_is_used_for_its_own_account_and_is_not_stored() {
        let user = Having(&[("AZURE_STORAGE_ACCOUNT", "mine"), ("AZURE_STORAGE_KEY", "hush")]);
        let own = Remote::of("az://c", &user).unwrap();
        assert_eq!((value(&own, "RCLONE_AZUREBLOB_ACCOUNT"), own.borrowed.len()), (Some("mine"), 1));
        assert!(!format!("{own:?}").contains("hush"));
        let other = Remote::of("https://theirs.blob.core.windows.net/c", &user).unwrap();
        assert_eq!((value(&other, "RCLONE_AZUREBLOB_ENV_AUTH"), other.borrowed.len()), (Some("true"), 0));
    }

    #[test]
    fn credentials_in_a_url_are_not_shown() {
        assert_eq!(shown("https://me:word@host/file?token=1"), "host/file");
        assert_eq!(shown("oci://b@region"), "oci://b@region");
    }
}
