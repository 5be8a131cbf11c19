// Lays out the two npm packages and packs them: node pack.mjs ADDON CONDA_PREFIX
import { execFileSync } from 'node:child_process'
import {
  copyFileSync,
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  writeFileSync,
} from 'node:fs'
import { machine } from 'node:os'
import { dirname, relative, resolve } from 'node:path'

const [addon, prefix] = process.argv.slice(2).map((path) => realpathSync(path))
const platform = `linux-${process.arch}-gnu`
const readJson = (path) => JSON.parse(readFileSync(path, 'utf8'))
const { scripts, devDependencies, ava, napi, ...main } = readJson('package.json')

// `npm publish --provenance` checks that each manifest names the repository that the workflow runs in.
const { GITHUB_SERVER_URL: server, GITHUB_REPOSITORY: project } = process.env
const repository = project && { type: 'git', url: `git+${server}/${project}.git` }

function stage(name, manifest, readme, fill) {
  const folder = resolve('target/package/npm', name)
  rmSync(folder, { recursive: true, force: true })
  mkdirSync(folder, { recursive: true })
  writeFileSync(`${folder}/package.json`, JSON.stringify({ ...manifest, repository }, null, 2))
  copyFileSync(readme, `${folder}/README.md`)
  for (const licence of ['LICENSE-APACHE', 'LICENSE-MIT']) copyFileSync(licence, `${folder}/${licence}`)
  fill(folder)
  const tarball = execFileSync('npm', ['pack', '--silent', '--pack-destination', resolve('release')], { cwd: folder })
  console.log(`release/${tarball}`.trim())
}

/** libfabric and what it needs beyond glibc, each under the name that it is asked for by. */
function carry(folder) {
  const libfabric = `${prefix}/lib/libfabric.so.1`
  const needed = [...`${execFileSync('ldd', [libfabric])}`.matchAll(/(\S+) => (\S+)/g)].filter(([, , path]) =>
    path.startsWith(prefix),
  )
  const packages = readdirSync(`${prefix}/conda-meta`)
    .filter((name) => name.endsWith('.json'))
    .map((name) => readJson(`${prefix}/conda-meta/${name}`))
  mkdirSync(`${folder}/lib`)
  for (const [, name, path] of [['', 'libfabric.so.1', libfabric], ...needed]) {
    copyFileSync(path, `${folder}/lib/${name}`)
    const owner = packages.find(({ files }) => files.includes(relative(prefix, realpathSync(path))))
    const notices = `${folder}/licenses/${owner.name}-${owner.version}`
    const parts = ['info/about.json', 'info/licenses', 'share/licenses', 'info/recipe']
    for (const part of parts.filter((part) => existsSync(`${owner.extracted_package_dir}/${part}`)))
      cpSync(`${owner.extracted_package_dir}/${part}`, `${notices}/${part}`, { recursive: true, dereference: true })
    // GCC's libraries come with their exception to the GPL, but not with the GPL itself.
    if (owner.license.startsWith('GPL-3.0')) copyFileSync('/usr/share/common-licenses/GPL-3', `${notices}/GPL-3`)
  }
}

/** The notices of the crates that are compiled into the addon. */
function carryCrateLicences(folder) {
  const cargo = (...words) => `${execFileSync('cargo', [...words, '--locked'], { maxBuffer: 1 << 28 })}`
  const tree = ['tree', '--package', 'weftnet-node', '--edges', 'normal,no-proc-macro', '--prefix', 'none']
  const linked = new Set(
    cargo(...tree)
      .split('\n')
      .map((line) => line.split(' ', 2).join(' ')),
  )
  const { packages } = JSON.parse(
    cargo('metadata', '--format-version', '1', '--filter-platform', `${machine()}-unknown-linux-gnu`),
  )
  const crates = packages.filter(({ name, version, source }) => source && linked.has(`${name} v${version}`))
  const index = crates.map(({ name, version, license, authors }) =>
    `${name} ${version}: ${license} ${authors.join(', ')}`.trim(),
  )
  mkdirSync(`${folder}/licenses/crates`)
  writeFileSync(`${folder}/licenses/crates/INDEX`, `${index.join('\n')}\n`)
  for (const { name, version, manifest_path: manifest } of crates) {
    for (const file of readdirSync(dirname(manifest)).filter((file) => /^(licen[cs]e|copying|notice)/i.test(file)))
      cpSync(`${dirname(manifest)}/${file}`, `${folder}/licenses/crates/${name}-${version}/${file}`, {
        recursive: true,
      })
  }
}

rmSync('release', { recursive: true, force: true })
mkdirSync('release')
// The checkout's own manifest names no platform package, or `npm ci` would look for them in the registry.
const optionalDependencies = Object.fromEntries(
  ['x64', 'arm64'].map((cpu) => [`weftnet-linux-${cpu}-gnu`, main.version]),
)
stage('weftnet', { ...main, optionalDependencies }, 'README.md', (folder) => {
  // The addon's pattern names no file, so the addon goes into the platform package alone.
  for (const part of main.files.filter((part) => existsSync(part)))
    cpSync(part, `${folder}/${part}`, { recursive: true })
})
stage(platform, { ...readJson(`npm/${platform}/package.json`), version: main.version }, 'npm/README.md', (folder) => {
  copyFileSync(addon, `${folder}/weftnet.${platform}.node`)
  carry(folder)
  carryCrateLicences(folder)
})
