// The packages as a user gets them. `npm run test:package` builds them first.
import { existsSync, mkdirSync, readFileSync, realpathSync, writeFileSync } from 'node:fs'
import test from 'ava'
import { fabricInfo } from 'weftnet'
import { root } from '../helpers/child.mjs'
import { mainTarball, project, tarballs } from '../helpers/package.mjs'

test('the tarballs work with no build, and with no system libfabric', async (t) => {
  const { run } = project(t)
  await run(`npm install --ignore-scripts ${tarballs.join(' ')}`)
  t.is(await run('node echo.mjs'), 'system')
  t.regex(await run('npx weftnet info'), /^libfabric /)

  const system = realpathSync(fabricInfo().library)
  const others = (await run(`ldd ${system} | awk '/libibverbs|librdmacm|libnl|libefa/ { print $3 }'`)).split('\n')
  const hide = [system, ...others].map((path) => `mount --bind /dev/null ${path}`).join('; ')
  t.is(
    await run(`unshare --mount sh -ec '${hide}; node echo.mjs; ${root}target/conda/node/bin/node echo.mjs'`),
    'carried\ncarried',
  )
  const lacking = await t.throwsAsync(
    run(`rm -r node_modules/weftnet-linux-*/lib; unshare --mount sh -ec '${hide}; node echo.mjs'`),
  )
  t.regex(lacking.stderr, /apt-get install libfabric1.*ERR_NO_LIBFABRIC/s)
})

test('a system libfabric that is too old, with a libibverbs to match, gives way to the carried one', async (t) => {
  const { run } = project(t)
  await run(`
    npm install --ignore-scripts ${tarballs.join(' ')}; mkdir old; cd old
    echo 'IBVERBS_1.0 { ibv_fork_init; };' >verbs.map; echo 'FABRIC_1.0 { fi_version; };' >fabric.map
    echo 'void ibv_fork_init(void) {}' >verbs.c
    echo 'void ibv_fork_init(void); unsigned fi_version(void) { ibv_fork_init(); return 1 << 16 | 11; }' >fabric.c
    cc -shared -fPIC verbs.c -o libibverbs.so.1 -Wl,-soname,libibverbs.so.1,--version-script=verbs.map
    cc -shared -fPIC fabric.c ./libibverbs.so.1 -o libfabric.so.1 -Wl,-soname,libfabric.so.1,--version-script=fabric.map`)
  t.is(await run('LD_LIBRARY_PATH=$PWD/old node echo.mjs'), 'carried')
})

test('nothing in the platform package needs a glibc after 2.28, and each library has its licence', async (t) => {
  const { run } = project(t)
  await run(`tar xf ${tarballs.find((path) => path !== mainTarball)}`)
  const newest = await run(
    "objdump -T package/*.node package/lib/* | grep -o 'GLIBC_2\\.[0-9]*' | cut -d. -f2 | sort -n | tail -n 1",
  )
  t.true(Number(newest) > 0 && Number(newest) <= 28, newest)
  t.regex(await run('ls package/licenses/libfabric*/info/licenses'), /COPYING/)
  t.regex(await run('ls package/licenses/crates/{aws-lc-sys,rustls}-0*'), /LICENSE.*LICENSE/s)
})

test('every page that the README links to is in the package', async (t) => {
  const { cwd, run } = project(t)
  await run(`tar xf ${mainTarball}`)
  const links = [...readFileSync(`${cwd}/package/README.md`, 'utf8').matchAll(/]\((?!https:)(.+?)\)/g)]
  t.true(links.length > 5)
  for (const [, path] of links) t.true(existsSync(`${cwd}/package/${path}`), path)
})

test('an unsupported platform is told so', async (t) => {
  const { run } = project(t)
  await run(`mkdir node_modules; tar xf ${mainTarball}; mv package node_modules/weftnet`)
  const failure = async (setUp) => (await t.throwsAsync(run(`node -e "${setUp}; require('weftnet')"`))).stderr
  t.regex(
    await failure("Object.defineProperty(process, 'platform', { value: 'darwin' })"),
    /weftnet runs on linux-x64.*this is darwin/,
  )
  t.regex(await failure(''), /install weftnet-linux-.*-gnu.*bundled or traced, mark weftnet as external/)
})

test('the types check under nodenext and bundler', async (t) => {
  const { cwd, run } = project(t)
  await run(
    `mkdir node_modules; tar xf ${mainTarball}; mv package node_modules/weftnet; ln -s ${root}node_modules/@types node_modules/`,
  )
  const usage = `
    import { type CloseInfo, connect, ConnectionManager, WeftError } from 'weftnet'
    export async function use(): Promise<CloseInfo> {
      await using manager = new ConnectionManager()
      const connection = await connect((await manager.listen('a:0')).addresses, { retry: true, metadata: undefined })
      connection.on('message', (data, tag) => data.readUInt8(tag))
      // @ts-expect-error a number is not data
      await connection.send(1).catch((error) => error instanceof WeftError && error.code)
      return connection.closed
    }`
  for (const name of ['use.mts', 'use.cts']) writeFileSync(`${cwd}/${name}`, usage)
  const bin = `${root}node_modules/.bin`
  for (const modules of ['--module nodenext use.cts', '--module preserve --moduleResolution bundler']) {
    t.is(await run(`${bin}/tsc --noEmit --strict --exactOptionalPropertyTypes --target es2022 ${modules} use.mts`), '')
  }
  await t.notThrowsAsync(
    run(`${bin}/publint --strict ${mainTarball}; ${bin}/attw --no-definitely-typed ${mainTarball}`),
  )
})

test('npm builds it from a git URL', async (t) => {
  const { run } = project(t)
  // Optimising would take minutes, and show nothing more.
  const profile = ['OPT_LEVEL=0', 'LTO=off', 'CODEGEN_UNITS=16'].map((setting) => `CARGO_PROFILE_RELEASE_${setting}`)
  await run(`${profile.join(' ')} npm install git+file://${root}`)
  t.is(await run('node echo.mjs'), 'system')
})

test('a Rust project uses the crate by git URL', async (t) => {
  const { cwd, run } = project(t)
  mkdirSync(`${cwd}/src`)
  const dependencies = `weftnet = { git = "file://${root}" }\ntokio = { version = "1", features = ["macros", "rt"] }`
  writeFileSync(
    `${cwd}/Cargo.toml`,
    `[package]\nname = "outside"\nedition = "2024"\n\n[dependencies]\n${dependencies}\n`,
  )
  t.regex(
    await run(
      `cp ${root}crates/weftnet/examples/ping_pong.rs src/main.rs; cargo run --quiet --target-dir ${root}target/outside`,
    ),
    /^2000 round trips/,
  )
})
