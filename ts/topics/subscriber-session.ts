// A subscriber's connection to its publisher: gives subscriptions their channels, and passes frames on to them.

import { Body } from '../channels/body'
import type { Link } from '../channels/link'
import { type FrameHandler, Multiplexer } from '../channels/multiplexer'
import { CONNECTION, expect, readU32, readU64, u64 } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import type { SubscriptionQueue } from './subscription-queue'
import type { Topic } from './types'
import { decodeFilters, encodeFilter, GAP_CAUSES, SLOW_POLICIES, TopicKind } from './wire'

export interface SubscriberOwner {
  handleReady(): void
  handleSubscribed(queue: SubscriptionQueue): void
  /** A subscription's channel and filters are free. */
  handleUnsubscribed(queue: SubscriptionQueue): void
  handleClosed(error: Error | undefined, isFeedOver: boolean): void
}

interface Channel {
  readonly id: number
  readonly queue: SubscriptionQueue
  /** By id. */
  readonly topics: (Topic | undefined)[]
  isLeaving: boolean
}

export class SubscriberSession implements FrameHandler {
  readonly multiplexer: Multiplexer
  readonly #owner: SubscriberOwner
  readonly #maxBytes: number
  /** By id. */
  readonly #channels: (Channel | undefined)[] = [undefined]
  readonly #freeIds: number[] = []
  readonly #byQueue = new Map<SubscriptionQueue, Channel>()
  #slowTimeoutMs = 0
  #isFeedOver = false

  constructor(link: Link, maxBytes: number, owner: SubscriberOwner) {
    this.multiplexer = new Multiplexer(link, this)
    this.#owner = owner
    this.#maxBytes = maxBytes
    this.multiplexer.open(maxBytes)
  }

  /** The owner keeps within the limits on subscriptions and filters. */
  subscribe(queue: SubscriptionQueue): void {
    const { outbox } = this.multiplexer
    const { filters, policy, window } = queue.terms
    const id = this.#freeIds.pop() ?? this.#channels.length
    const channel = { id, queue, topics: [], isLeaving: false }
    this.#channels[id] = channel
    this.#byQueue.set(queue, channel)
    queue.attach({
      slowTimeoutMs: this.#slowTimeoutMs,
      sendCredit: (credit, skipped) =>
        outbox.send(TopicKind.Credit, 0, id, new Body([OUTGOING.concat([u64(credit), u64(skipped)])])),
      unshared: (data) => this.multiplexer.unshared(data),
    })
    const frame = OUTGOING.concat([u64(window), u64(queue.unread), ...filters.map(encodeFilter)])
    const body = new Body([frame])
    outbox.send(TopicKind.Subscribe, SLOW_POLICIES.indexOf(policy), id, body)
    body.release()
  }

  unsubscribe(queue: SubscriptionQueue): void {
    const channel = this.#byQueue.get(queue) as Channel
    channel.isLeaving = true
    queue.detach()
    this.multiplexer.outbox.send(TopicKind.Unsubscribe, 0, channel.id)
  }

  maxBytesOf(kind: number): number | undefined {
    return kind === TopicKind.Message ? this.#maxBytes : undefined
  }

  handleOpen(additions: Buffer): void {
    this.#slowTimeoutMs = readU32(additions)
    this.#owner.handleReady()
  }

  handleFrame(kind: number, argument: number, id: number, body: Buffer): void {
    const channel = this.#channels[id]
    if (kind === TopicKind.Message && channel && !channel.isLeaving) {
      const topic = channel.topics[argument]
      expect(topic !== undefined, 'a message has a topic that it has not named')
      channel.queue.handleMessage(body, topic)
    } else if (kind === TopicKind.End && id === CONNECTION) {
      this.#isFeedOver = true
    } else {
      expect(channel, 'a frame belongs to no subscription')
      if (!channel.isLeaving) this.#handleControl(channel, kind, argument, body)
      else if (kind === TopicKind.Unsubscribed) this.#free(channel)
    }
  }

  #handleControl({ queue, topics }: Channel, kind: number, argument: number, body: Buffer): void {
    if (kind === TopicKind.Topic) {
      const [topic] = decodeFilters(body, 1)
      expect(typeof topic === 'string' || typeof topic === 'bigint', 'a topic is malformed')
      topics[argument] = topic
    } else if (kind === TopicKind.Gap) {
      expect(argument < GAP_CAUSES.length, 'a gap has no known cause')
      queue.handleGap({ cause: GAP_CAUSES[argument], count: readU64(body) })
    } else if (kind === TopicKind.Stalled) {
      queue.handleStalled()
    } else {
      expect(kind === TopicKind.Subscribed, 'a frame does not suit its subscription')
      this.#owner.handleSubscribed(queue)
    }
  }

  #free({ id, queue }: Channel): void {
    this.#channels[id] = undefined
    this.#freeIds.push(id)
    this.#byQueue.delete(queue)
    this.#owner.handleUnsubscribed(queue)
  }

  handleClose(error: Error | undefined): void {
    for (const queue of this.#byQueue.keys()) queue.detach()
    this.#owner.handleClosed(error, this.#isFeedOver)
  }
}
