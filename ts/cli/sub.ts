// `weftnet sub`: prints a feed, one line for each message.
import { isUtf8 } from 'node:buffer'
import { inspect } from 'node:util'
import { printable } from '../common/printable'
import { decode, type Gap, type Publication, Subscriber, type TopicFilter, type WeftError } from '../index'
import { dialOptions, explain, type PeerOptions, UsageError } from './connecting'
import { formatJson } from './json'
import { printLines } from './terminal'

/** A number may be meant as a name or as an id, so it is both. */
function filtersOf(word: string): TopicFilter[] {
  if (word.endsWith('*')) return [{ prefix: word.slice(0, -1) }]
  const digits = /^(\d+|0x[\da-f]+)n?$/i.exec(word.replace(/(?<=\w)_(?=\w)/g, ''))?.[1]
  return digits !== undefined && BigInt(digits) < 2n ** 64n ? [word, BigInt(digits)] : [word]
}

/** Says how a word was taken, since a mistyped id or prefix is a name that nobody publishes. */
function describe(word: string): string {
  const [first, id] = filtersOf(word)
  if (typeof first === 'object') return `names that begin with ${JSON.stringify(first.prefix)}`
  return `${id === undefined ? '' : `the id ${id} and `}the name ${JSON.stringify(first)}`
}

/** Of a longer message, a line shows its size and its start. */
const LONGEST_SHOWN = 1024
const START_SHOWN = 64

function textOf(data: Buffer): string {
  const isText = isUtf8(data) && !data.includes(0)
  if (data.length <= LONGEST_SHOWN) return isText ? `${data}` : `0x${data.toString('hex')}`
  const start = isText ? data.toString('utf8', 0, START_SHOWN) : `0x${data.toString('hex', 0, START_SHOWN / 2)}`
  return `${start}... (${data.length} bytes)`
}

/** A message that is no value is shown as it is. */
function decoded(data: Buffer): { value: unknown } | undefined {
  try {
    return { value: decode(data) }
  } catch {
    return undefined
  }
}

function asText({ topic, data }: Publication, decodes: boolean): string {
  const found = decodes ? decoded(data) : undefined
  const isLarge = data.length > LONGEST_SHOWN
  const brief = { breakLength: Infinity, compact: true, depth: 2, maxArrayLength: 4, maxStringLength: START_SHOWN }
  const summary = (value: unknown) => `${inspect(value, brief).slice(0, LONGEST_SHOWN)} (${data.length} bytes)`
  const shown = found ? (isLarge ? summary(found.value) : formatJson(found.value)) : textOf(data)
  return `${printable(`${topic}`)}\t${printable(shown)}`
}

function asJson({ topic, data, gap }: Publication, decodes: boolean): string {
  const found = decodes ? decoded(data) : undefined
  const content = found ?? (isUtf8(data) ? { text: `${data}` } : { base64: data.toString('base64') })
  return formatJson({ topic, ...content, gap: gap && { cause: gap.cause, count: gap.count } })
}

function reportGap({ cause, count }: Gap): void {
  if (cause === 'disconnected') console.error('lost the publisher; messages may be missed until it is back')
  else console.error(`missed ${count} messages${cause === 'slow' ? '' : ' that were too large'}`)
}

export async function sub(
  peerOptions: PeerOptions,
  words: string[],
  flags: { json: boolean; wait: boolean; decode: boolean; count: number },
): Promise<void> {
  if (words.length === 0) throw new UsageError("sub needs a topic; '*' is every named one")
  const subscriber = await Subscriber.connect(peerOptions.addresses, dialOptions(peerOptions)).catch(
    (error: WeftError) => {
      throw explain(error, peerOptions.secret)
    },
  )
  // Someone who only takes a look must not slow the feed for everyone.
  const subscription = await subscriber.subscribe(words.flatMap(filtersOf), { whenSlow: flags.wait ? 'wait' : 'drop' })
  subscription.on('gap', reportGap)
  subscriber.on('connect', () => console.error('the publisher is back'))
  console.error(`subscribed to ${printable(words.map(describe).join('; '))}`)
  async function* lines(): AsyncGenerator<string> {
    let left = flags.count
    for await (const publication of subscription) {
      yield (flags.json ? asJson : asText)(publication, flags.decode)
      if (--left === 0) return
    }
  }
  await printLines(lines())
  await subscriber.close()
}
