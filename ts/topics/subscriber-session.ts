// A subscriber's connection to one publisher: gives subscriptions their channels, and passes frames on to them.

import { Body } from '../channels/body'
import type { Link } from '../channels/link'
import { type FrameHandler, Multiplexer } from '../channels/multiplexer'
import { CONNECTION, expect, readU32, readU64, u64 } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import { endingAt } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import type { Inflow } from './inflow'
import type { SubscriptionQueue } from './subscription-queue'
import type { Topic } from './types'
import { decodeTopic, encodeFilter, GAP_CAUSES, MOST_RETAINED_TOPICS, SLOW_POLICIES, TopicKind } from './wire'

export interface SubscriberOwner {
  handleReady(): void
  /** After 'leaving', the subscription's channel and filters are free. */
  handleConfirmed(queue: SubscriptionQueue, state: 'subscribing' | 'leaving'): void
  /** The connection brings nothing more. This comes once. */
  handleRetired(error: Error | undefined, hasFeedEnded: boolean): void
}

export interface RetainedTopic {
  topic: Topic
  byteLength: number
}

interface Channel {
  readonly id: number
  readonly queue: SubscriptionQueue
  readonly inflow: Inflow
  /** By id. */
  readonly topics: (Topic | undefined)[]
  isLeaving: boolean
}

export class SubscriberSession implements FrameHandler {
  readonly multiplexer: Multiplexer
  readonly #owner: SubscriberOwner
  readonly #source: object
  readonly #maxBytes: number
  /** By id. */
  readonly #channels: (Channel | undefined)[] = [undefined]
  readonly #freeIds: number[] = []
  readonly #byQueue = new Map<SubscriptionQueue, Channel>()
  #slowTimeoutMs = 0
  #hasFeedEnded = false
  #isRetired = false
  #listing: { topics: RetainedTopic[]; done: Deferred<RetainedTopic[]> } | undefined

  constructor(link: Link, source: object, maxBytes: number, owner: SubscriberOwner) {
    this.multiplexer = new Multiplexer(link, this)
    this.#owner = owner
    this.#source = source
    this.#maxBytes = maxBytes
    this.multiplexer.open(maxBytes)
  }

  /** The owner keeps within the limits on subscriptions and filters. */
  subscribe(queue: SubscriptionQueue): void {
    const { outbox } = this.multiplexer
    const { filters, policy, window } = queue.terms
    const id = this.#freeIds.pop() ?? this.#channels.length
    const inflow = queue.inflowFrom(this.#source)
    const channel = { id, queue, inflow, topics: [], isLeaving: false }
    this.#channels[id] = channel
    this.#byQueue.set(queue, channel)
    inflow.attach({
      publisher: this.multiplexer.link.remoteAddress,
      slowTimeoutMs: this.#slowTimeoutMs,
      sendCredit: (credit, skipped) =>
        outbox.send(TopicKind.Credit, 0, id, new Body([OUTGOING.concat([u64(credit), u64(skipped)])])),
      unshared: (data) => this.multiplexer.unshared(data),
    })
    if (inflow.isGapDue) queue.handleGap(inflow, { cause: 'disconnected' })
    inflow.isGapDue = false
    const frame = OUTGOING.concat([u64(window), u64(inflow.unread), ...filters.map(encodeFilter)])
    const body = new Body([frame])
    outbox.send(TopicKind.Subscribe, SLOW_POLICIES.indexOf(policy), id, body)
    body.release()
  }

  unsubscribe(queue: SubscriptionQueue): void {
    const channel = this.#byQueue.get(queue) as Channel
    if (channel.isLeaving) return
    channel.isLeaving = true
    channel.inflow.detach()
    this.multiplexer.outbox.send(TopicKind.Unsubscribe, 0, channel.id)
  }

  unsubscribeAll(): void {
    for (const queue of this.#byQueue.keys()) this.unsubscribe(queue)
  }

  /** The publisher is no longer wanted. If the user has asked for that, nothing that the user wants is missed. */
  leave(cause: 'user' | 'lookup'): void {
    const inUse = this.#channelsInUse()
    this.unsubscribeAll()
    this.multiplexer.outbox.finish()
    for (const { queue, inflow } of inUse) {
      if (cause === 'user') inflow.isGapDue = true
      else queue.handleGap(inflow, { cause: 'disconnected' })
    }
    this.#retire(undefined)
  }

  #channelsInUse(): Channel[] {
    return [...this.#byQueue.values()].filter(({ isLeaving, inflow }) => !isLeaving && inflow.wasSubscribed)
  }

  /** Call it once at most. */
  listRetained(): Promise<RetainedTopic[]> {
    this.#listing = { topics: [], done: deferred() }
    this.multiplexer.outbox.send(TopicKind.List, 0, CONNECTION)
    return this.#listing.done.promise
  }

  #handleListed(body: Buffer): void {
    expect(
      this.#listing && this.#listing.topics.length <= MOST_RETAINED_TOPICS,
      'it has listed more than was asked for',
    )
    const { topics, done } = this.#listing
    if (body.length === 0) done.resolve(topics)
    else topics.push({ byteLength: readU64(body), topic: decodeTopic(body.subarray(8)) })
  }

  maxBytesOf(kind: number): number | undefined {
    return kind === TopicKind.Message ? this.#maxBytes : undefined
  }

  handleOpen(additions: Buffer): void {
    this.#slowTimeoutMs = readU32(additions)
    if (!this.#isRetired) this.#owner.handleReady()
  }

  handleFrame(kind: number, argument: number, id: number, body: Buffer): void {
    const channel = this.#channels[id]
    if (kind === TopicKind.Message && channel && !channel.isLeaving) {
      const topic = channel.topics[argument]
      expect(topic !== undefined, 'a message has a topic that it has not named')
      channel.queue.handleMessage(channel.inflow, body, topic)
    } else if (kind === TopicKind.End && id === CONNECTION) {
      this.#hasFeedEnded = true
    } else if (kind === TopicKind.Listed && id === CONNECTION) {
      this.#handleListed(body)
    } else {
      expect(channel, 'a frame belongs to no subscription')
      if (!channel.isLeaving) this.#handleControl(channel, kind, argument, body)
      else if (kind === TopicKind.Unsubscribed) this.#free(channel)
    }
  }

  #handleControl({ queue, inflow, topics }: Channel, kind: number, argument: number, body: Buffer): void {
    if (kind === TopicKind.Topic) {
      topics[argument] = decodeTopic(body)
    } else if (kind === TopicKind.Gap) {
      expect(argument < GAP_CAUSES.length, 'a gap has no known cause')
      queue.handleGap(inflow, { cause: GAP_CAUSES[argument], count: readU64(body) })
    } else if (kind === TopicKind.Stalled) {
      inflow.handleStalled()
    } else if (kind === TopicKind.Widen) {
      inflow.widen()
    } else {
      expect(kind === TopicKind.Subscribed, 'a frame does not suit its subscription')
      inflow.wasSubscribed = true
      this.#owner.handleConfirmed(queue, 'subscribing')
    }
  }

  #free({ id, queue }: Channel): void {
    this.#channels[id] = undefined
    this.#freeIds.push(id)
    this.#byQueue.delete(queue)
    if (!this.#isRetired) this.#owner.handleConfirmed(queue, 'leaving')
  }

  handleClose(error: Error | undefined): void {
    for (const { inflow, isLeaving } of this.#byQueue.values()) if (!isLeaving) inflow.detach()
    const cutShort = error || !this.#hasFeedEnded ? this.#channelsInUse() : []
    for (const { queue, inflow } of cutShort) queue.handleGap(inflow, { cause: 'disconnected' })
    this.#listing?.done.reject(error ?? endingAt(this.multiplexer.link.remoteAddress, 'the publisher has closed'))
    this.#retire(error)
  }

  #retire(error: Error | undefined): void {
    if (this.#isRetired) return
    this.#isRetired = true
    this.#owner.handleRetired(error, this.#hasFeedEnded)
  }
}
