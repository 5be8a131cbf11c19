// The package keeps the last release's API, as api-extractor reads the two, but for the breaks in CHANGELOG.md.
import { readFileSync } from 'node:fs'
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { listedBreaks, release } from '../helpers/release.mjs'

/** What callers build themselves, so that a new member must be optional, and a member may come to accept more. */
const BUILT_BY_CALLERS = /^weftnet!(\w+Options|Deadline|PoolSize|Address)#/

/** Each exported declaration and member, by its reference. */
function surfaceOf(folder) {
  const apiJsonFilePath = `${folder}target/weftnet.api.json`
  const compilerOptions = { module: 'node16', lib: ['es2023', 'esnext.disposable'], types: ['node'], strict: true }
  const config = ExtractorConfig.prepare({
    configObjectFullPath: undefined,
    packageJsonFullPath: `${folder}package.json`,
    configObject: {
      projectFolder: folder,
      mainEntryPointFilePath: `${folder}dist/index.d.ts`,
      compiler: { overrideTsconfig: { compilerOptions, files: [`${folder}dist/index.d.ts`] } },
      docModel: { enabled: true, apiJsonFilePath },
    },
  })
  if (!Extractor.invoke(config, { messageCallback: (message) => (message.handled = true) }).succeeded)
    throw new Error(`api-extractor cannot read ${folder}`)
  const surface = new Map()
  const visit = ({ canonicalReference, excerptTokens, isOptional, members = [] }) => {
    const text = excerptTokens?.map((token) => token.text).join('')
    if (text)
      surface.set(canonicalReference.replace(/:member\(1\)$/, ':member'), {
        text: text.replace(/\s+/g, ' '),
        isOptional,
      })
    members.forEach(visit)
  }
  visit(JSON.parse(readFileSync(apiJsonFilePath, 'utf8')))
  return surface
}

/** The members of the union that a property or an alias declares. What is in braces or parentheses stays whole. */
const alternativesOf = (text) => text.replace(/^.*?[:=] |;$/g, '').split(/ \| (?![^{(]*[})])/)

/** Parameters that accept all that they did in the last release, as their text was and is. Empty this after a release. */
const WIDENED_PARAMETERS = {
  'Publisher.publish': ['options?: Deadline', 'options?: Deadline & { retain?: boolean | undefined; }'],
  'RpcClient.connect': ['options?: Shared<ConnectOptions>', 'options?: ClientOptions'],
  'Subscriber.connect': ['publisher: Rails', 'to: Rails | { publishers: readonly Rails[]; }'],
}

/** A class's events are compared one by one, as its members. */
const withoutEvents = (text) => text.replace(/ extends EventEmitter<{.*}>/, '')
const argumentsOfEvent = (text) => /^\w+: \[(.*)\];$/.exec(text)?.[1]

function keeps(reference, old, current) {
  if (old === current) return true
  if (reference.endsWith(':class')) return withoutEvents(old) === withoutEvents(current)
  const [was, is] = [old, current].map(argumentsOfEvent)
  // A listener may ignore further arguments.
  if (was !== undefined && is !== undefined) return was === '' || is.startsWith(`${was}, `)
  const widened = WIDENED_PARAMETERS[nameOf(reference)]
  if (widened) return old.replace(...widened) === current
  // Callers lose nothing if an option accepts more, and they must expect new codes.
  const mayWiden = BUILT_BY_CALLERS.test(reference) || reference === 'weftnet!ErrorCode:type'
  const isStillOptional = /^\w+\?/.test(current) || !/^\w+\?/.test(old)
  return mayWiden && isStillOptional && alternativesOf(old).every((type) => alternativesOf(current).includes(type))
}

/** As the changelog writes it: `connect`, or `RpcServer.close`. */
const nameOf = (reference) => reference.replace(/^weftnet!|:\w+(\(\d+\))?$/g, '').replace('#', '.')

function unlistedBreaks(old, current, listed) {
  const found = new Map()
  for (const [reference, { text }] of old) {
    const now = current.get(reference)?.text
    if (now === undefined) found.set(reference, 'is gone')
    else if (!keeps(reference, text, now)) found.set(reference, `was ${text} and is ${now}`)
  }
  for (const [reference, { isOptional }] of current) {
    const owner = reference.match(BUILT_BY_CALLERS)?.[1]
    if (old.has(`weftnet!${owner}:interface`) && !old.has(reference) && !isOptional) found.set(reference, 'is required')
  }
  const named = [...found].map(([reference, how]) => [nameOf(reference), how])
  return named.filter(([name]) => !listed.includes(name)).map((parts) => parts.join(' '))
}

const [old, current] = [surfaceOf(release), surfaceOf(root)]

test('the TypeScript surface breaks nothing that the changelog does not list', (t) => {
  t.true(old.size > 150, `${old.size} declarations`)
  t.deepEqual(unlistedBreaks(old, current, listedBreaks()), [])
})

test('a removal, a new signature, a narrower option, a wider result and a required option are caught, until listed', (t) => {
  const broken = new Map(old)
  const change = (reference, from, to) => broken.set(reference, { text: old.get(reference).text.replace(from, to) })
  broken.delete('weftnet!Connection#flush:member')
  change('weftnet!allocate:function(1)', 'number', 'bigint')
  change('weftnet!ConnectionOptions#secret:member', 'string | ', '')
  change('weftnet!ConnectionOptions#tls:member', 'Uint8Array | ', '')
  change('weftnet!Gap#cause:member', ';', " | 'other';")
  broken.set('weftnet!ListenOptions#backlog:member', { text: 'backlog: number;', isOptional: false })
  change('weftnet!Subscription#message:member', 'data: Buffer, ', '')
  change('weftnet!Subscription:class', ', AsyncDisposable', '')
  // These three break nothing.
  change('weftnet!Subscription#gap:member', ']', ', more: number]')
  change('weftnet!ConnectionOptions#metadata:member', ';', ' | false;')
  change('weftnet!ErrorCode:type', '= ', "= 'ERR_NEW' | ")
  const left = (changelog) => unlistedBreaks(old, broken, listedBreaks(changelog)).map((line) => line.split(' ')[0])
  const unlisted = [
    'ConnectionOptions.secret',
    'ConnectionOptions.tls',
    'Gap.cause',
    'ListenOptions.backlog',
    'Subscription',
    'Subscription.message',
  ]
  t.deepEqual(left('## Unreleased').sort(), ['Connection.flush', ...unlisted, 'allocate'])
  const changelog = [
    '## Unreleased',
    '- A mention of `Gap.cause` lists nothing.',
    '  Breaks: `Connection.flush`, `allocate`, `ConnectionOptions`',
    '## An earlier release',
    '  Breaks: `Gap.cause`',
  ]
  t.deepEqual(left(changelog.join('\n')).sort(), unlisted)
})
