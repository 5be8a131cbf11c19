// What the compiler makes of a user's code.
import { execFile } from 'node:child_process'
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { promisify } from 'node:util'
import test from 'ava'
import { root } from '../helpers/child.mjs'

const folder = `${root}target/typed/`
const run = (program, ...words) => promisify(execFile)(program, words, { cwd: folder })

/** Resolves with the compiler's complaints. */
async function compile(name, source) {
  mkdirSync(folder, { recursive: true })
  writeFileSync(`${folder}${name}.mts`, source)
  const flags =
    '--ignoreConfig --strict --exactOptionalPropertyTypes --module nodenext --target es2022 --rootDir . --outDir out'
  return (await run(`${root}node_modules/.bin/tsc`, ...flags.split(' '), `${name}.mts`).catch((error) => error)).stdout
}

test('the README’s first program is a typed call, which compiles and runs', async (t) => {
  const [, language, code] = /^```(?!sh)(\w+)\n(.*?)^```/ms.exec(readFileSync(`${root}README.md`, 'utf8'))
  t.is(language, 'ts')
  t.is(await compile('readme', code), '')
  t.deepEqual(await run(process.execPath, 'out/readme.mjs'), {
    stdout: `${/\/\/ prints (.*)/.exec(code)[1]}\n`,
    stderr: '',
  })
})

test('a misspelt method, a wrong request type or a wrong shape fails tsc', async (t) => {
  const source = `
    import { type CallContext, lend, Publisher, RpcClient, RpcServer, Subscriber, type Topic } from 'weftnet'
    const service = {
      add: ({ a, b }: { a: number; b: number }) => a + b,
      who: async (_: undefined, { headers }: CallContext) => headers.name,
      fail(): never { throw new Error() },
      size: (data: Float32Array) => data.length,
      async *count(last: number) { yield last },
      async total(items: AsyncIterable<number>) { for await (const item of items) return item },
    }
    await using server = await RpcServer.listen('a:0', service, { maxConcurrentCalls: undefined })
    await using client = await RpcClient.connect<typeof service>({ servers: [server.addresses] })
    const sum: number = await client.call('add', { a: 1, b: 2 }, { timeoutMs: 1, headers: undefined })
    const name: string = await client.call('who')
    await client.call('fail')
    await client.call('size', lend(new Float32Array(1)))
    await client.call('total', client.stream('count', 1))
    for await (const item of client.stream('count', sum)) item.toFixed()
    // @ts-expect-error misspelt
    await client.call('ad', { a: 1, b: 2 })
    // @ts-expect-error wrong request
    await client.call('add', { a: 1, b: '2' })
    // @ts-expect-error no request
    await client.call('add')
    // @ts-expect-error wrong reply
    const text: string = await client.call('add', { a: 1, b: 2 })
    // @ts-expect-error it streams
    await client.call('count', 1)
    // @ts-expect-error it does not
    client.stream('add', { a: 1, b: 2 })
    // @ts-expect-error not a method
    await RpcServer.listen('a:0', { size: 1 })
    await (await RpcClient.connect('a:1')).call('anything', 1)

    const publisher = await Publisher.listen('a:0')
    // @ts-expect-error an id is a bigint
    await publisher.publish(1, name)
    const subscription = await (await Subscriber.connect('a:1')).subscribe([1n, { prefix: '' }], { whenSlow: 'latest' })
    subscription.on('message', (data, topic: Topic) => data.readUInt8()).on('gap', ({ count }) => count?.toFixed())`
  t.is(await compile('usage', source), '')
})

test('a class instance as a service, and a method that takes or returns what cannot be sent, fail tsc', async (t) => {
  const source = `
    import { methodsOf, RpcClient, RpcServer, type Service } from 'weftnet'
    class Store { get(key: string) { return key.length } wipe() {} }
    type Json = null | number | string | Json[] | { [key: string]: Json }
    interface Tree { name: string; message: string; made?: Date; children: readonly Tree[]; pair: [bigint, Buffer] }
    interface Api { size(tree: Tree): Promise<number> }
    declare const api: Api
    const at = 'a:0'
    await RpcServer.listen(at, {
      json: (value: Json) => value,
      tree: async (tree: Tree) => new Map([[tree, new Set([Float32Array.of(1)])]]),
      rows: (rows: Record<string, number>) => ({ rows, view: new DataView(new ArrayBuffer(1)) }),
      anything: (value: unknown) => JSON.parse(String(value)),
      untyped: (request, { headers }) => [request, headers.name],
      async nothing() {},
      async *both(items: AsyncIterable<Tree>) { yield* items },
      self() { return 1 },
    })
    await RpcServer.listen(at, {})
    await RpcServer.listen(at, { ...api })
    const serve = <S extends Service<S>>(service: S) => RpcServer.listen(at, service)
    const exposed = methodsOf(new Store(), ['get'])
    await serve(exposed)
    const client = await RpcClient.connect<typeof exposed>(at)
    const length: number = await client.call('get', 'key')
    await (await RpcClient.connect<Api>(at)).call('size', {} as Tree)
    // @ts-expect-error not exposed
    await client.call('wipe')
    // @ts-expect-error no such method
    methodsOf(new Store(), ['gett'])
    // @ts-expect-error an instance
    await RpcServer.listen(at, new Store())
    ${[
      '(callback: () => void) => 1',
      '(request: { nested: { url: URL }[] }) => 1',
      '(items: AsyncIterable<symbol>) => 1',
      '() => () => 1',
      'async () => new Store()',
      '() => ({ later: Promise.resolve(1) })',
      '() => new Map([[1, /a/]])',
      '() => ({ error: new Error() })',
      '() => (Math.random() ? 1 : Symbol())',
      'async function* () { yield { run() {} } }',
    ]
      .map((method) => `// @ts-expect-error\nawait RpcServer.listen(at, { method: ${method} })`)
      .join('\n')}`
  t.is(await compile('sendable', source), '')
})

test('validators give the caller their input type and the method their output type, and state can be declared', async (t) => {
  const source = `
    import type { StandardSchemaV1 } from '@standard-schema/spec'
    import * as v from 'valibot'
    import { type Middleware, type Renewable, RpcClient, RpcServer, Subscriber, validated } from 'weftnet'
    import { z } from 'zod'
    declare module 'weftnet' { interface CallState { user: string } }
    declare const standard: StandardSchemaV1<string, Date>
    const service = {
      length: validated(z.string().transform((text) => text.length), (length, { state }) => [length.toFixed(), state.user]),
      count: validated(v.object({ last: v.optional(v.number(), 3) }), async function* ({ last }) { yield last + 1 }),
      year: validated(standard, async (date) => date.getFullYear()),
    }
    const authenticate: Middleware = async (context, next) => { context.state.user = context.method; await next() }
    const server = await RpcServer.listen('a:0', service, { use: [authenticate] })
    const client = await RpcClient.connect<typeof service>({ servers: ['a:1'] }, { headers: () => ({ a: 'b' }) })
    const texts: string[] = await client.call('length', 'abc')
    const year: number = await client.call('year', '2020')
    for await (const item of client.stream('count', {})) item.toFixed()
    // @ts-expect-error the output type
    await client.call('length', 3)
    // @ts-expect-error it streams
    await client.call('count', {})
    const subscriber = await Subscriber.connect({ publishers: ['a:1'] })
    const all: Renewable[] = [server.on('rejected', ({ code }) => code), client.on('dialError', ({ code }) => code), subscriber]
    ;(await subscriber.subscribe('a')).on('message', (data, topic, { host }) => host).on('gap', (gap) => gap.publisher.port)`
  t.is(await compile('validated', source), '')
})
