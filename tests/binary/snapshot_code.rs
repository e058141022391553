//! A snapshot's job runs the code as it was at submit, by whichever path it is reached.

use crate::harness::*;

/// Runs each line as a submit in `project`, then `edit`, and only then the jobs. Returns their logs.
fn logs_after(sandbox: &Sandbox, submits: &[&str], edit: &str) -> Vec<String> {
    sandbox.headlet(&["pause"]).ok();
    let ids: Vec<String> = submits.iter().map(|line| sandbox.shell(&format!("cd project; {line}")).ok()).collect();
    sandbox.shell(&format!("cd project; {edit}; headlet resume")).ok();
    ids.iter().map(|id| sandbox.log(&sandbox.wait(id.trim())["id"].to_string())).collect()
}

#[test]
fn programs_and_scripts_come_from_the_copy_however_they_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write("project/bin/tool", "#!/bin/sh\necho old\n");
    sandbox.write("project/my scripts/a.sh", "echo old\n");
    sandbox.write("project/task.yaml", "workdir: .\nrun: tool\n");
    sandbox.shell("chmod +x project/bin/tool; ln -s $PWD/project ~/link").ok();
    sandbox.shell("echo 'PATH=~/link/bin:$PATH' >~/.bashrc").ok();
    let submits = [
        "PATH=$PWD/bin:$PATH headlet submit --snapshot -- tool",
        "PATH=~/link/bin:$PATH headlet submit task.yaml",
        "headlet submit --snapshot --env PATH=$PWD/bin:$PATH -- tool",
        "headlet submit --snapshot -- $PWD/bin/tool",
        "headlet submit --snapshot -- env PATH=/bin:$PWD/bin tool",
        r#"headlet submit --snapshot -- sh "$PWD/my scripts/a.sh""#,
        r#"headlet submit --snapshot -c "sh '$PWD/my scripts/a.sh'""#,
        r#"headlet submit --snapshot --each s=a -- sh "$PWD/my scripts/{s}.sh""#,
        "headlet submit --snapshot -- sh -c 'true;~/link/bin/tool|cat'",
        r#"headlet submit --snapshot -c 'export PATH="$HOME/link/bin:$PATH"; tool'"#,
    ];
    assert_eq!(logs_after(&sandbox, &submits, "sed -i s/old/new/ bin/tool */a.sh"), ["old\n"; 10]);

    let reruns = ["headlet rerun 4", "headlet rerun 7", "headlet rerun 4 --snapshot"];
    let edit = "sed -i s/new/newest/ bin/tool";
    assert_eq!(logs_after(&sandbox, &reruns, edit), ["old\n", "old\n", "new\n"]);
}

#[test]
fn what_was_left_out_is_still_found_and_an_output_goes_where_it_was_sent() {
    let sandbox = Sandbox::new();
    for (name, text) in [(".gitignore", "data\nbin/built\n.venv\n"), ("data/rows", "rows\n"), ("results.csv", "")] {
        sandbox.write(&format!("project/{name}"), text);
    }
    for name in ["bin/built", "bin/other", ".venv/bin/python"] {
        sandbox.write(&format!("project/{name}"), "#!/bin/sh\necho found\n");
    }
    sandbox.shell("chmod -R +x project").ok();
    let submits = [
        "PATH=$PWD/bin:$PATH headlet submit --snapshot -- built",
        "PATH=$PWD/.venv/bin:$PATH headlet submit --snapshot -- python",
        "headlet submit --snapshot -- .venv/bin/python",
        "headlet submit --snapshot -- cp $PWD/data/rows $PWD/results.csv",
    ];
    assert_eq!(logs_after(&sandbox, &submits, "true"), ["found\n", "found\n", "found\n", ""]);
    assert_eq!(sandbox.read("project/results.csv"), "rows\n");
}

/// An editable install of a flat project is a module like this one, which a `.pth` file imports.
const FINDER: &str = "
import importlib.util, sys
MAPPING = {'flat': 'PROJECT/flat'}
class Finder:
    def find_spec(name, *_):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py')
sys.meta_path.append(Finder)
";

#[test]
fn python_imports_from_the_copy_and_keeps_its_own_sitecustomize() {
    let sandbox = Sandbox::new();
    let has_python = sandbox.shell("python3 -m venv --without-pip project/.venv").status.success();
    require!(has_python.then_some(()).ok_or("python3"));
    let files = [
        (".gitignore", ".venv\n_version.py\n"),
        ("src/model/__init__.py", "from ._version import built\nversion = 'old'"),
        ("src/model/_version.py", "built = 'built'"),
        ("flat/__init__.py", "version = 'old'"),
        ("lib/extra.py", "version = 'old'"),
        ("lib/sitecustomize.py", "print('custom', end=' ')"),
        ("train.py", "import model; print(model.version, model.built)"),
        ("task.yaml", "workdir: .\nrun: . ~/venv/bin/activate; python train.py\n"),
    ];
    for (name, text) in files {
        sandbox.write(&format!("project/{name}"), text);
    }
    sandbox
        .shell("cd project; echo $PWD/src >$(echo .venv/lib/*/site-packages)/model.pth; ln -s $PWD/.venv ~/venv")
        .ok();
    sandbox.write("finder", FINDER.replace("PROJECT", sandbox.path("project").to_str().unwrap()));
    let install = "cp finder ~/venv/lib/*/site-packages; cd ~/venv/lib/*/site-packages";
    sandbox.shell(&format!("{install}; mv finder __editable___flat.py; echo import __editable___flat >flat.pth")).ok();
    sandbox.shell("echo 'export PYTHONPATH=/elsewhere' >~/.bashrc").ok();
    let submits = [
        "headlet submit --snapshot -- $PWD/.venv/bin/python train.py",
        "headlet submit task.yaml",
        r#"headlet submit --snapshot -c 'cd /; ~/venv/bin/python -c "import flat; print(flat.version)"'"#,
        "PYTHONPATH=$PWD/lib headlet submit --snapshot -- python3 -c 'import extra; print(extra.version)'",
    ];
    let logs =
        logs_after(&sandbox, &submits, "sed -i s/old/newer/ src/model/__init__.py flat/__init__.py lib/extra.py");
    assert_eq!(logs, ["old built\n", "old built\n", "old\n", "custom old\n"]);
}
