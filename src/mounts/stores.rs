//! The stores that speak S3: where each is, how it is addressed, and which region its requests are signed for.

use super::remote::{Credentials, Remote, pairs};
use crate::model::error::{Error, Result, require};

/// Those with a profile of their scheme's name, and the files, in the home, in which SkyPilot's users keep it.
const PROFILES: [(&str, &str, &str); 5] = [
    ("r2", ".cloudflare/r2.credentials", ".cloudflare/r2.config"),
    ("nebius", ".aws/credentials", ".aws/config"),
    ("cw", ".coreweave/cw.credentials", ".coreweave/cw.config"),
    ("vastdata", ".vastdata/vastdata.credentials", ".vastdata/vastdata.config"),
    ("oci", ".oci/s3.credentials", ".oci/s3.config"),
];
const AWS_KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

/// rclone reads none of these from a profile, and signs for us-east-1 unless it is told.
struct Server {
    endpoint: Option<String>,
    region: Option<String>,
    /// Whether a bucket's name goes in the host's, and not in the path.
    is_virtual: bool,
}

impl Server {
    fn in_profile(config: Option<String>, profile: &str) -> Self {
        let setting = |wanted: &str| {
            let mut values = section(config.as_deref()?, profile).filter_map(|line| line.split_once('='));
            values.find(|(name, _)| name.trim() == wanted).map(|(_, value)| value.trim().to_owned())
        };
        let is_virtual = setting("addressing_style").is_some_and(|style| style == "virtual");
        Self { endpoint: setting("endpoint_url"), region: setting("region"), is_virtual }
    }

    fn serve(self, provider: &str, remote: Remote) -> Remote {
        let mut defaults = pairs([
            ("RCLONE_S3_ENV_AUTH", "true"),
            ("RCLONE_S3_PROVIDER", provider),
            ("RCLONE_S3_NO_CHECK_BUCKET", "true"),
        ]);
        defaults.extend(self.endpoint.map(|endpoint| ("RCLONE_S3_ENDPOINT".into(), endpoint)));
        defaults.extend(self.region.map(|region| ("RCLONE_S3_REGION".into(), region)));
        defaults.extend(self.is_virtual.then(|| ("RCLONE_S3_FORCE_PATH_STYLE".into(), "false".into())));
        Remote { backend: ":s3:".into(), defaults, anonymous: pairs([("RCLONE_S3_ENV_AUTH", "false")]), ..remote }
    }
}

pub fn speaks_s3(scheme: &str) -> bool {
    ["s3", "cos"].contains(&scheme) || PROFILES.iter().any(|(known, ..)| *known == scheme)
}

/// For a URL that names a region, as `oci://bucket@region/path` does: the file, in the home, that it must agree with.
pub fn config_to_match(url: &str) -> Option<&'static str> {
    let (scheme, path) = url.split_once("://")?;
    let (.., config) = PROFILES.iter().find(|(known, ..)| *known == scheme)?;
    path.split('/').next()?.contains('@').then_some(config)
}

pub fn has_endpoint(url: &str, config: &str) -> bool {
    url.split_once("://").is_some_and(|(scheme, _)| Server::in_profile(Some(config.into()), scheme).endpoint.is_some())
}

pub fn locate(scheme: &str, remote: Remote, user: &impl Credentials) -> Result<Remote> {
    let mut remote = match PROFILES.iter().find(|(known, ..)| *known == scheme) {
        Some(&store) => with_profile(store, remote, user)?,
        None if scheme == "cos" => on_ibm(remote, user)?,
        None => as_aws_says(remote, user),
    };
    // rclone has its own name for this, and 1.60 reaches no store at all while AWS's is set.
    if let Some(authorities) = user.variable("AWS_CA_BUNDLE") {
        remote.defaults.push(("RCLONE_CA_CERT".into(), authorities));
        remote.overrides.push(("AWS_CA_BUNDLE".into(), String::new()));
    }
    Ok(remote)
}

fn as_aws_says(remote: Remote, user: &impl Credentials) -> Remote {
    let config = user.variable("AWS_CONFIG_FILE").or_else(|| in_home(".aws/config", user));
    let profile = user.variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let mut server = Server::in_profile(config.and_then(|path| user.file(&path)), &profile);
    server.endpoint = given_endpoint(user).or(server.endpoint);
    server.region = given_region(user).or(server.region);
    let is_amazons = server.endpoint.as_ref().is_none_or(|url| url.contains("amazonaws.com"));
    server.serve(if is_amazons { "AWS" } else { "Other" }, remote)
}

fn on_ibm(remote: Remote, user: &impl Credentials) -> Result<Remote> {
    let (region, path) = remote.path.split_once('/').ok_or_else(|| {
        Error::invalid(format_args!("{} lacks a region or a bucket; write cos://REGION/BUCKET", remote.url))
    })?;
    let endpoint = format!("https://s3.{region}.cloud-object-storage.appdomain.cloud");
    let server =
        Server { endpoint: given_endpoint(user).or(Some(endpoint)), region: Some(region.into()), is_virtual: false };
    Ok(server.serve("IBMCOS", Remote { path: path.into(), ..remote }))
}

fn with_profile(store: (&str, &str, &str), mut remote: Remote, user: &impl Credentials) -> Result<Remote> {
    let (scheme, credentials, config) = store;
    let read = |path| user.file(&in_home(path, user)?);
    let mut server = Server::in_profile(read(config), scheme);
    let has_keys = read(credentials).is_some_and(|text| section(&text, scheme).next().is_some());
    if has_keys {
        let [credentials, config] = [credentials, config].map(|path| in_home(path, user).unwrap_or_default());
        remote.overrides = pairs([
            ("AWS_SHARED_CREDENTIALS_FILE", &credentials),
            ("AWS_CONFIG_FILE", &config),
            ("AWS_PROFILE", scheme),
        ]);
        remote.overrides.extend(pairs(AWS_KEYS.map(|name| (name, ""))));
    }
    let account = read(".cloudflare/accountid").filter(|_| scheme == "r2");
    let accounts = account.map(|id| format!("https://{}.r2.cloudflarestorage.com", id.trim()));
    // A bucket in one of R2's jurisdictions has an endpoint that the account does not tell.
    let own = server.endpoint.or(accounts);
    // AWS's region goes with AWS's endpoint, and is otherwise meant for Amazon.
    let variables_region = given_endpoint(user).filter(|_| own.is_none()).and_then(|_| given_region(user));
    let usual = (scheme == "cw" && has_keys).then(|| "https://cwobject.com".into());
    // With no endpoint at all, the request would go to Amazon, where the name is someone else's.
    let endpoint = own.or_else(|| given_endpoint(user)).or(usual).ok_or_else(|| {
        Error::invalid(format_args!(
            "cannot tell where {} is; keep the files that SkyPilot uses, such as ~/{credentials}, or set \
             AWS_ENDPOINT_URL, or make a remote named {scheme} with `rclone config`",
            remote.url
        ))
    })?;
    let after = |word| endpoint.split_once(word).and_then(|(_, rest)| rest.split('.').next()).map(String::from);
    let implied = match scheme {
        "oci" => after("objectstorage."),
        "nebius" => after("//storage.").filter(|_| endpoint.contains(".nebius.")),
        _ => None,
    };
    server.region = server.region.or(implied).or(variables_region);
    // As in oci://bucket@region/path.
    if let Some((bucket, rest)) = remote.path.split_once('@').filter(|(bucket, _)| !bucket.contains('/')) {
        let (asked, within) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let region = server.region.get_or_insert_with(|| asked.into());
        require(region == asked, || {
            format!("{} is in {asked}, and your endpoint is in {region}; change one, or ~/{config}", remote.url)
        })?;
        remote.path = format!("{bucket}{within}");
    }
    if scheme == "r2" || (server.region.is_none() && ["cw", "vastdata"].contains(&scheme)) {
        server.region = Some("auto".into());
    }
    // Oracle has an endpoint for each style.
    server.is_virtual |= scheme == "cw" || endpoint.contains("//vhcompat.objectstorage.");
    server.endpoint = Some(endpoint);
    Ok(server.serve(if scheme == "r2" { "Cloudflare" } else { "Other" }, remote))
}

fn in_home(path: &str, user: &impl Credentials) -> Option<String> {
    Some(format!("{}/{path}", user.variable("HOME")?))
}

fn given_endpoint(user: &impl Credentials) -> Option<String> {
    ["RCLONE_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter().find_map(|name| user.variable(name))
}

fn given_region(user: &impl Credentials) -> Option<String> {
    user.variable("AWS_REGION").or_else(|| user.variable("AWS_DEFAULT_REGION"))
}

/// The lines of one profile, in a file of AWS's.
fn section<'a>(text: &'a str, profile: &'a str) -> impl Iterator<Item = &'a str> {
    let begins_it = move |line: &str| {
        let name = line.strip_prefix('[').and_then(|line| line.split_once(']'));
        name.is_some_and(|(name, _)| name.strip_prefix("profile ").unwrap_or(name).trim() == profile)
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.skip_while(move |line| !begins_it(line)).skip(1).take_while(|line| !line.starts_with('['))
}
