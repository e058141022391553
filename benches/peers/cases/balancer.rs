//! `wrk` through headlet's load balancer and through nginx, in front of the same replicas.

use std::net::{TcpListener, TcpStream};
use std::rc::Rc;

use procfs::process::Process;

use crate::commands::{Run, find, settle, until};
use crate::options::Options;
use crate::queues::Headlet;
use crate::sandbox::Sandbox;
use crate::table::Table;
use crate::{Result, SLOTS, ensure, processes};

const CONNECTIONS: &str = "64";

/// Answers so cheaply that the proxy is what is measured.
const REPLICA: &str = "server { listen 127.0.0.1:$HEADLET_PORT; return 200 ok; }";

pub fn measure(options: &Options) -> Result {
    let (wrk, nginx) = match (find("wrk"), find("nginx")) {
        (Ok(wrk), Ok(nginx)) => (wrk, nginx),
        (Err(missing), _) | (_, Err(missing)) => {
            println!("\nSkipped: {missing}.");
            return Ok(());
        }
    };
    let sandbox = Rc::new(Sandbox::new()?);
    let headlet = Headlet::start_in(Rc::clone(&sandbox), SLOTS, &[])?;
    let run = nginx_script("replica-$HEADLET_PORT", REPLICA);
    let task = serde_json::json!({ "service": { "replicas": SLOTS }, "envs": { "NGINX": nginx }, "run": run });
    std::fs::write(sandbox.file("service.yaml"), task.to_string())?;
    let endpoint = headlet.command(&["serve", "up", "service.yaml", "--name", "bench"]).text()?;

    let status = headlet.runtime.block_on(headlet.connect()?.service("bench"))?;
    let balancer = u32::try_from(status.balancer_pid.ok_or("the service has no balancer")?)?;
    let servers: String = status
        .replicas
        .iter()
        .flat_map(|replica| replica.port)
        .map(|port| format!("server 127.0.0.1:{port}; "))
        .collect();
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let script = nginx_script("proxy", &proxy(&address.to_string(), &servers));
    let peer = sandbox.command("bash").args(["-c", &script]).env("NGINX", &nginx).background()?;
    until("nginx listens", || Ok(TcpStream::connect(address).is_ok()))?;

    let contestants =
        [("nginx", format!("http://{address}"), peer.0.id()), ("headlet", endpoint.trim().into(), balancer)];
    let (mut rates, mut costs) = (Table::new("Requests a second"), Table::new("The proxy's CPU for a request, µs"));
    let seconds = format!("{}s", options.size(5));
    for _ in 0..options.runs {
        for (name, url, pid) in &contestants {
            let proxy = Process::new(i32::try_from(*pid)?)?;
            let before = processes::cpu_seconds(&proxy)?;
            let report = sandbox.command(&wrk).args(["-t", "1", "-c", CONNECTIONS, "-d", &seconds, url]).text()?;
            let (requests, rate) = read_report(&report)?;
            rates.record(name, rate);
            costs.record(name, (processes::cpu_seconds(&proxy)? - before) * 1e6 / requests);
            settle();
        }
    }
    rates.print();
    costs.print();
    Ok(())
}

/// Does what headlet's balancer does: least load, kept connections and the same added headers.
fn proxy(address: &str, servers: &str) -> String {
    format!(
        r"upstream replicas {{ least_conn; {servers} keepalive 1024; keepalive_requests 1000000000; }}
        server {{
            listen {address};
            location / {{
                proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection '';
                proxy_set_header X-Forwarded-For \$proxy_add_x_forwarded_for; proxy_set_header X-Forwarded-Proto http;
            }}
        }}"
    )
}

/// Becomes nginx, as one process with all its files in the present directory. The shell fills in variables.
fn nginx_script(name: &str, http: &str) -> String {
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;")).concat();
    format!(
        r#"echo "daemon off; master_process off; pid {name}.pid; events {{ worker_connections 1000; }}
        http {{ access_log off; keepalive_requests 1000000000; {paths} {http} }}" > {name}.conf
        exec "$NGINX" -e stderr -p "$PWD" -c {name}.conf"#
    )
}

/// How many requests were answered, and how many a second.
fn read_report(report: &str) -> Result<(f64, f64)> {
    let has_failures = report.contains("Non-2xx") || report.contains("Socket errors");
    ensure(!has_failures, format_args!("some requests failed:\n{report}"))?;
    let requests = report.lines().find_map(|line| Some(line.split_once(" requests in ")?.0));
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    let (requests, rate) = requests.zip(rate).ok_or_else(|| format!("cannot read wrk's report:\n{report}"))?;
    Ok((requests.trim().parse()?, rate.trim().parse()?))
}
