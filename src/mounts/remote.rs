//! From a URL to what rclone needs: a backend, a path, and where the user's credentials are.

use serde::{Deserialize, Serialize};

use crate::model::error::{Error, Result};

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
}

/// What the user's environment and home hold.
pub trait Credentials {
    fn variable(&self, name: &str) -> Option<String>;
    fn file(&self, path: &str) -> Option<String>;
    /// Whether rclone has a remote of this name.
    fn has_remote(&self, name: &str) -> bool;
}

/// Stores that speak S3, with the profile and the files, in the home, that SkyPilot's users keep for each.
const S3_STORES: [(&str, &str, &str, &str); 5] = [
    ("r2", "r2", ".cloudflare/r2.credentials", ".cloudflare/r2.config"),
    ("nebius", "nebius", ".aws/credentials", ".aws/config"),
    ("cw", "cw", ".coreweave/cw.credentials", ".coreweave/cw.config"),
    ("vastdata", "vastdata", ".vastdata/vastdata.credentials", ".vastdata/vastdata.config"),
    ("oci", "oci", ".oci/s3.credentials", ".oci/s3.config"),
];
const AZURE: &str = ".blob.core.windows.net/";
const AWS_KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

/// Without its query and its user, which may be credentials.
pub fn shown(url: &str) -> &str {
    let url = url.split('?').next().unwrap_or(url);
    url.rsplit_once('@').filter(|_| url.starts_with("http")).map_or(url, |(_, rest)| rest)
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

impl Remote {
    pub fn of(url: &str, user: &impl Credentials) -> Result<Self> {
        let (scheme, path) = url.split_once("://").unwrap_or_default();
        let path = path.trim_end_matches('/');
        let plain = Self { url: url.into(), backend: format!(":{scheme}:"), path: path.into(), ..Self::default() };
        let azure = |account: Option<&str>, path: &str| {
            let mut defaults = pairs([("RCLONE_AZUREBLOB_ENV_AUTH", "true")]);
            defaults.extend(account.map(|account| ("RCLONE_AZUREBLOB_ACCOUNT".into(), account.into())));
            let anonymous = pairs([("RCLONE_AZUREBLOB_ENV_AUTH", "false")]);
            Self { backend: ":azureblob:".into(), path: path.into(), defaults, anonymous, ..plain.clone() }
        };
        Ok(match scheme {
            "http" | "https" => match path.split_once(AZURE).filter(|_| !path.contains('?')) {
                Some((account, path)) => azure(Some(account), path),
                None => {
                    let overrides = pairs([("RCLONE_HTTP_URL", url)]);
                    Self { backend: ":http:".into(), path: String::new(), overrides, ..plain }
                }
            },
            _ if user.has_remote(scheme) => Self { backend: format!("{scheme}:"), ..plain },
            "az" | "azure" => azure(None, path),
            "gs" | "gcs" => Self {
                backend: ":gcs:".into(),
                defaults: pairs([("RCLONE_GCS_ENV_AUTH", "true"), ("RCLONE_GCS_BUCKET_POLICY_ONLY", "true")]),
                anonymous: pairs([("RCLONE_GCS_ENV_AUTH", "false"), ("RCLONE_GCS_ANONYMOUS", "true")]),
                ..plain
            },
            "s3" => {
                let config = user.variable("AWS_CONFIG_FILE").or_else(|| in_home(".aws/config", user));
                let profile = user.variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
                let configured = || endpoint_in(&user.file(&config?)?, &profile);
                plain.on_s3(given_endpoint(user).or_else(configured))
            }
            "cos" => {
                let (region, path) = path.split_once('/').unwrap_or((path, ""));
                let endpoint = format!("https://s3.{region}.cloud-object-storage.appdomain.cloud");
                Self { path: path.into(), ..plain }.on_s3(given_endpoint(user).or(Some(endpoint)))
            }
            _ => match S3_STORES.iter().find(|(known, ..)| *known == scheme) {
                Some(&store) => plain.on_store(store, user)?,
                None => plain,
            },
        })
    }

    fn on_s3(self, endpoint: Option<String>) -> Self {
        let provider =
            if endpoint.as_ref().is_some_and(|url| !url.contains("amazonaws.com")) { "Other" } else { "AWS" };
        let mut defaults = pairs([
            ("RCLONE_S3_ENV_AUTH", "true"),
            ("RCLONE_S3_PROVIDER", provider),
            ("RCLONE_S3_NO_CHECK_BUCKET", "true"),
        ]);
        defaults.extend(endpoint.map(|endpoint| ("RCLONE_S3_ENDPOINT".into(), endpoint)));
        Self { backend: ":s3:".into(), defaults, anonymous: pairs([("RCLONE_S3_ENV_AUTH", "false")]), ..self }
    }

    fn on_store(mut self, store: (&str, &str, &str, &str), user: &impl Credentials) -> Result<Self> {
        let (scheme, profile, credentials, config) = store;
        let read = |path| user.file(&in_home(path, user)?);
        let account = read(".cloudflare/accountid").filter(|_| scheme == "r2");
        let own_endpoint = account.map(|id| format!("https://{}.r2.cloudflarestorage.com", id.trim()));
        // With no endpoint at all, the request would go to Amazon, where the name is someone else's.
        let endpoint = own_endpoint.or_else(|| endpoint_in(&read(config)?, profile)).or_else(|| given_endpoint(user));
        let endpoint = endpoint.ok_or_else(|| {
            Error::invalid(format_args!(
                "cannot tell where {} is; keep the files that SkyPilot uses, such as ~/{credentials}, or set \
                 AWS_ENDPOINT_URL, or make a remote named {scheme} with `rclone config`",
                self.url
            ))
        })?;
        if read(credentials).is_some_and(|text| section(&text, profile).next().is_some()) {
            let [credentials, config] = [credentials, config].map(|path| in_home(path, user).unwrap_or_default());
            self.overrides = pairs([
                ("AWS_SHARED_CREDENTIALS_FILE", &credentials),
                ("AWS_CONFIG_FILE", &config),
                ("AWS_PROFILE", profile),
            ]);
            self.overrides.extend(pairs(AWS_KEYS.map(|name| (name, ""))));
        }
        // As in oci://bucket@region/path.
        if let Some((bucket, rest)) = self.path.split_once('@').filter(|(bucket, _)| !bucket.contains('/')) {
            self.path = format!("{bucket}{}", rest.find('/').map_or("", |at| &rest[at..]));
        }
        Ok(self.on_s3(Some(endpoint)))
    }

    /// As rclone's arguments name it.
    pub fn target(&self) -> String {
        format!("{}{}", self.backend, self.path)
    }
}

/// It is fetched by its URL, in every mode. Only a URL that ends in a slash lists others.
pub fn is_web_file(url: &str) -> bool {
    let is_azure = url.contains(AZURE) && !url.contains('?');
    (url.starts_with("http://") || url.starts_with("https://")) && !is_azure && !url.ends_with('/')
}

fn in_home(path: &str, user: &impl Credentials) -> Option<String> {
    Some(format!("{}/{path}", user.variable("HOME")?))
}

fn given_endpoint(user: &impl Credentials) -> Option<String> {
    ["RCLONE_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter().find_map(|name| user.variable(name))
}

/// The lines of one profile, in a file of AWS's.
fn section<'a>(text: &'a str, profile: &'a str) -> impl Iterator<Item = &'a str> {
    let begins_it = move |line: &str| {
        let name = line.strip_prefix('[').and_then(|line| line.strip_suffix(']'));
        name.is_some_and(|name| name.strip_prefix("profile ").unwrap_or(name).trim() == profile)
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.skip_while(move |line| !begins_it(line)).skip(1).take_while(|line| !line.starts_with('['))
}

fn endpoint_in(config: &str, profile: &str) -> Option<String> {
    let mut values = section(config, profile).filter_map(|line| line.split_once('='));
    values.find(|(name, _)| name.trim() == "endpoint_url").map(|(_, url)| url.trim().into())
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

        fn has_remote(&self, name: &str) -> bool {
            self.variable(name).is_some()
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
        assert!(Remote::of("cw://b", &user).unwrap_err().to_string().contains("~/.coreweave/cw.credentials"));
    }

    #[test]
    fn credentials_in_a_url_are_not_shown() {
        assert_eq!(shown("https://me:word@host/file?token=1"), "host/file");
        assert_eq!(shown("oci://b@region"), "oci://b@region");
    }
}
