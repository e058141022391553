use std::io::{Write, read_to_string};
use std::net::TcpStream;

use headlet::{Error, JobSpec, ServiceSpec, ServiceState, UpdateMode};

use crate::fixture::{Embedded, in_time};

/// Two replicas that serve a file with this text.
fn service(agent: &Embedded, text: &str) -> ServiceSpec {
    std::fs::create_dir(agent.path(text)).and_then(|()| std::fs::write(agent.path(text).join("text"), text)).unwrap();
    let server = JobSpec::shell("exec timeout 120 python3 -m http.server --bind 127.0.0.1 $HEADLET_PORT");
    ServiceSpec::service(server.cwd(agent.path(text))).replicas(2)
}

fn fetch(address: &str) -> std::io::Result<String> {
    let mut connection = TcpStream::connect(address)?;
    connection.write_all(b"GET /text HTTP/1.0\r\n\r\n")?;
    read_to_string(connection)
}

#[tokio::test]
async fn a_service_is_started_updated_and_taken_down() {
    let agent = Embedded::start();
    let endpoint = agent.serve("files", service(&agent, "first")).await.unwrap().endpoint.unwrap();
    let address = endpoint.strip_prefix("http://").unwrap();
    let status = in_time(agent.wait_service("files")).await.unwrap();
    assert_eq!((status.state, status.ready), (ServiceState::Ready, 2));
    assert!(fetch(address).unwrap().ends_with("first"));

    agent.update_service("files", service(&agent, "second"), UpdateMode::BlueGreen).await.unwrap();
    assert_eq!(in_time(agent.wait_service("files")).await.unwrap().version, 2);
    assert!(fetch(address).unwrap().ends_with("second"));

    in_time(agent.take_down("files", false)).await.unwrap();
    assert!(fetch(address).is_err());
    assert!(matches!(agent.service("files").await, Err(Error::UnknownService { .. })));
}

#[tokio::test]
async fn a_job_runs_on_a_pools_worker_with_its_variables() {
    let agent = Embedded::start();
    let worker = JobSpec::shell("").env("MODEL", agent.path("model")).each_task(|task| {
        (task.setup, task.run) = (Some(r#"echo loaded >> "$MODEL""#.into()), None);
    });
    agent.serve("warm", ServiceSpec::pool(worker)).await.unwrap();
    for _ in 0..2 {
        assert_eq!(in_time(agent.output_of(JobSpec::shell(r#"cat "$MODEL""#).pool("warm"))).await, b"loaded\n");
    }
    in_time(agent.take_down("warm", false)).await.unwrap();
    assert_eq!(agent.services().await.unwrap(), []);
}
